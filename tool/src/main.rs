fn main() -> std::process::ExitCode {
    seqlane_tool::main()
}
