fn main() -> std::process::ExitCode {
    strata_run::main_with(std::env::args_os(), strata_run::driver::open_cuda)
}
