fn main() -> std::process::ExitCode {
    keylet::cli::main()
}
