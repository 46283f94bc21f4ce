// The vendored build of Idiomorph is a classic script, which defines this global.
declare const Idiomorph: typeof import("idiomorph").Idiomorph;
