//! The `rescind` program.

fn main() -> std::process::ExitCode {
    rescind_coordinator::cli::main()
}
