fn main() -> std::process::ExitCode {
    plimsoll::main()
}
