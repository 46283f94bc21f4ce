/*
 * Linked into the static binary only. A static glibc still loads the modules that /etc/nsswitch.conf names, and
 * a module that was built for another version of glibc can crash the process. This limits lookups to the two
 * modules that are built in: hosts come from /etc/hosts and DNS, and users from /etc/passwd.
 */
#include <nss.h>

__attribute__((constructor)) static void use_built_in_modules(void) {
  __nss_configure_lookup("hosts", "files dns");
  __nss_configure_lookup("passwd", "files");
}
