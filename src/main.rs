fn main() -> std::process::ExitCode {
    argotether::main()
}
