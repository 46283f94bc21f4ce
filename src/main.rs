fn main() -> std::process::ExitCode {
    hookhold::main()
}
