#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // A pass needs memory for a moment in each minute, and should not hold it in between.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
    plimsoll::main()
}
