fn main() -> std::process::ExitCode {
    stratac::main_with(std::env::args_os(), None)
}
