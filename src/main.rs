//! The `hookhold` binary. It sets up the allocator, and leaves everything else to the library.

/// Much of the memory that a request allocates is freed by another thread, and the system's allocator is slow
/// at that.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// By default, the allocator keeps freed memory for seconds, which adds a tenth to the peak under load.
const KEEP_FREED_MILLIS: std::ffi::c_long = 50;

fn main() -> std::process::ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, KEEP_FREED_MILLIS);
    hookhold::main()
}
