//! Enforces the import rules of `docs/architecture.md` by reading the source tree.
//!
//! Test-only modules are exempt. A folder's `mod.rs` counts as one of its files, so a file must import from
//! its siblings directly, not through the re-exports of its own folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::{self, Visit};

/// A top-level module may import only the modules that come before it.
const ORDER: [&str; 32] = [
    "time",
    "backoff",
    "wake",
    "text",
    "wildcard",
    "json",
    "payload",
    "error",
    "memory",
    "model",
    "telemetry",
    "signature",
    "template",
    "http",
    "settings",
    "omnara",
    "source",
    "route",
    "store",
    "targets",
    "dispatch",
    "ingest",
    "backfill",
    "maintenance",
    "acme",
    "ops",
    "alert",
    "api",
    "dashboard",
    "config",
    "relay",
    "cli",
];

/// Imports that the order would allow, but that would tie together two modules that must stay apart.
const FORBIDDEN: [(&str, &str); 2] = [("targets", "store"), ("dashboard", "api")];

/// The path of a module or an item, from the crate's root.
type ItemPath = Vec<String>;

/// For each file's module, the modules that it imports.
type Imports = BTreeMap<ItemPath, BTreeSet<ItemPath>>;

/// Collects the child modules that one file declares, and the paths that it mentions.
#[derive(Default)]
struct FileContents {
    children: Vec<String>,
    paths: Vec<ItemPath>,
}

impl FileContents {
    fn add_use_tree(&mut self, prefix: &[String], tree: &syn::UseTree) {
        let extended = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            syn::UseTree::Path(path) => self.add_use_tree(&extended(&path.ident), &path.tree),
            syn::UseTree::Name(name) => self.paths.push(extended(&name.ident)),
            syn::UseTree::Rename(rename) => self.paths.push(extended(&rename.ident)),
            syn::UseTree::Glob(_) => self.paths.push(prefix.to_vec()),
            syn::UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use_tree(prefix, tree);
                }
            }
        }
    }
}

impl Visit<'_> for FileContents {
    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        let test_only = module.attrs.iter().any(|attribute| {
            let list = attribute.meta.require_list();
            list.is_ok_and(|list| {
                list.path.is_ident("cfg") && list.tokens.to_string().contains("test")
            })
        });
        if !test_only {
            assert!(
                module.content.is_none(),
                "give module {} a file of its own",
                module.ident
            );
            self.children.push(module.ident.to_string());
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use_tree(&[], &item.tree);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths.push(
                path.segments
                    .iter()
                    .map(|segment| segment.ident.to_string())
                    .collect(),
            );
        }
        visit::visit_path(self, path);
    }
}

/// Reads `module` and the modules under it, and records the absolute paths that each one mentions.
fn read_module(module: ItemPath, source: &dyn Fn(&[String]) -> String, mentions: &mut Imports) {
    let mut contents = FileContents::default();
    contents.visit_file(&syn::parse_file(&source(&module)).unwrap());
    let absolute = |path: &ItemPath| {
        let ups = path
            .iter()
            .take_while(|segment| *segment == "super")
            .count();
        match path[0].as_str() {
            "crate" => Some(path[1..].to_vec()),
            "super" => Some([&module[..module.len() - ups], &path[ups..]].concat()),
            "self" => Some([&module, &path[1..]].concat()),
            _ => contents
                .children
                .contains(&path[0])
                .then(|| [&module[..], path].concat()),
        }
    };
    mentions.insert(
        module.clone(),
        contents.paths.iter().filter_map(absolute).collect(),
    );
    for child in contents.children {
        read_module([&module[..], &[child]].concat(), source, mentions);
    }
}

fn read_imports(source: &dyn Fn(&[String]) -> String) -> Imports {
    let mut mentions = Imports::new();
    read_module(Vec::new(), source, &mut mentions);
    let module_of = |path: &ItemPath| {
        let mut prefixes = (0..=path.len()).rev().map(|length| path[..length].to_vec());
        prefixes
            .find(|prefix| mentions.contains_key(prefix))
            .unwrap()
    };
    let resolve = |(module, paths): (&ItemPath, &BTreeSet<ItemPath>)| {
        (module.clone(), paths.iter().map(module_of).collect())
    };
    mentions.iter().map(resolve).collect()
}

fn order_violations(imports: &Imports) -> Vec<String> {
    let rank = |name: &str| ORDER.iter().position(|listed| *listed == name);
    let mut violations = Vec::new();
    for (module, imported) in imports {
        let Some(from) = module.first() else { continue };
        if rank(from).is_none() {
            violations.push(format!("{from} has no place in the import order"));
        }
        for other in imported {
            let to = other.first().map_or("lib.rs", String::as_str);
            let allowed = rank(to).is_some() && rank(to) <= rank(from);
            if !allowed || FORBIDDEN.contains(&(from, to)) {
                violations.push(format!("{} must not import {to}", module.join("::")));
            }
        }
    }
    violations
}

/// Within each folder, a subfolder counts as one file.
fn cycles(imports: &Imports) -> Vec<String> {
    let mut edges = BTreeSet::new();
    for (module, imported) in imports {
        for other in imported.iter().filter(|other| *other != module) {
            let shared = module.iter().zip(other).take_while(|(a, b)| a == b).count();
            let folder = module[..shared].join("/");
            let file = |path: &ItemPath| {
                format!(
                    "{folder}/{}",
                    path.get(shared).map_or("mod.rs", |name| name)
                )
            };
            if shared > 0 {
                edges.insert((file(module), file(other)));
            }
        }
    }
    // An import whose importer nothing imports, or whose target imports nothing, is in no cycle.
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| {
            before.iter().any(|edge| edge.1 == *from) && before.iter().any(|edge| edge.0 == *to)
        });
        if edges.len() == before.len() {
            return edges
                .iter()
                .map(|(from, to)| format!("{from} -> {to}"))
                .collect();
        }
    }
}

fn source_of(module: &[String]) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("src")
        .join(module.join("/"));
    let candidates = [
        path.join("lib.rs"),
        path.join("mod.rs"),
        path.with_extension("rs"),
    ];
    std::fs::read_to_string(candidates.iter().find(|file| file.exists()).unwrap()).unwrap()
}

#[test]
fn each_folder_imports_only_the_folders_before_it() {
    let violations = order_violations(&read_imports(&source_of));
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn the_files_of_a_folder_form_no_import_cycle() {
    let cycles = cycles(&read_imports(&source_of));
    assert!(cycles.is_empty(), "{cycles:#?}");
}

#[test]
fn every_module_opens_with_its_documentation() {
    let mut undocumented: Vec<_> = read_imports(&source_of).into_keys().collect();
    undocumented.retain(|module| !source_of(module).starts_with("//! "));
    assert!(undocumented.is_empty(), "{undocumented:?}");
}

#[test]
fn an_upward_import_and_a_cycle_are_both_reported() {
    let imports = read_imports(&|module| {
        let source = match module.join("/").as_str() {
            "" => "mod model; mod store;",
            "model" => "fn f() -> crate::store::Store {}",
            "store" => "mod a; mod b; mod c; pub use a::A; #[cfg(test)] mod tests;",
            "store/a" => "use super::{b::B, c::C};",
            "store/b" => "use super::A;",
            _ => "use crate::model::Event;",
        };
        source.to_owned()
    });
    assert_eq!(order_violations(&imports), ["model must not import store"]);
    let expected = [
        "store/a -> store/b",
        "store/b -> store/mod.rs",
        "store/mod.rs -> store/a",
    ];
    assert_eq!(cycles(&imports), expected);
}
