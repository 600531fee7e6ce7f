//! The command line. Results go to stdout and everything else to stderr.

mod backtest;
mod clean_up;
mod completions;
mod config;
mod explain;
mod export;
mod hpa_argument;
mod logging;
mod output;
mod plan;
mod report;
mod run;
mod selection;
mod snapshot;

use std::{
    fmt::Display,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::runtime::Builder;

use crate::{
    config::{Period, PrometheusSettings, Settings, ValueError},
    credentials,
    model::{Name, is_dns_label, printable},
    usage::prometheus::PrometheusError,
};

/// Sizes Kubernetes pods, adds the nodes they need and removes the rest.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Run(run::Arguments),
    /// Print what the daemon would do now and why, changing nothing
    Plan(plan::Arguments),
    /// Explain one workload, pod or node: evidence, size, caps, and what happens next
    Explain(explain::Arguments),
    /// Write the proposed sizes as files for Git: patches, Helm values or VPAs
    Export(export::Arguments),
    /// Replay recorded usage through the recommenders and score them
    Backtest(backtest::Arguments),
    /// Print what a period cost, by namespace and workload, and what changed in it
    Report(report::Arguments),
    /// Print, check or import settings
    #[command(subcommand)]
    Config(config::Command),
    /// After an uninstall, take plimsoll's taints and cordons off nodes and its conditions off VPAs
    CleanUp(clean_up::Arguments),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
struct ClusterArguments {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, env = "PLIMSOLL_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, env = "PLIMSOLL_CONTEXT", value_name = "NAME")]
    context: Option<String>,
}

#[derive(Args)]
struct CredentialsArguments {
    /// The folder that must hold every credential file named in the daemon's settings
    #[arg(long, env = "PLIMSOLL_CREDENTIALS_DIR", value_name = "DIR", default_value = credentials::DEFAULT_FOLDER)]
    credentials_dir: PathBuf,
}

/// How a command failed, which decides the exit code.
enum CommandError {
    /// Exit code 1.
    AtRunTime(String),
    /// Exit code 2.
    BadInput(String),
}

impl CommandError {
    fn at_run_time(cause: impl Display) -> Self {
        Self::AtRunTime(cause.to_string())
    }

    fn bad_input(cause: impl Display) -> Self {
        Self::BadInput(cause.to_string())
    }
}

pub fn main() -> ExitCode {
    let mut args = std::env::args_os().map(|arg| arg.to_string_lossy().into_owned());
    let definition = match args.next().as_deref().and_then(|path| Path::new(path).file_name()?.to_str()) {
        Some("kubectl-plimsoll") => Cli::command().bin_name("kubectl plimsoll"),
        Some("kubectl_complete-plimsoll") => {
            return ExitCode::from(u8::from(
                completions::for_kubectl(&Vec::from_iter(args), Cli::command()).is_err(),
            ));
        }
        _ => Cli::command(),
    };
    let Cli { command } =
        Cli::from_arg_matches(&definition.get_matches()).unwrap_or_else(|error| error.exit());
    let log_format = if let Command::Run(arguments) = &command { Some(arguments.log_format) } else { None };
    logging::init(log_format);
    let (code, cause) = match execute(command) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(CommandError::AtRunTime(cause)) => (1, cause),
        Err(CommandError::BadInput(cause)) => (2, cause),
    };
    match log_format {
        Some(_) => tracing::error!("{}", printable(&cause)),
        None => print_diagnostic("error", cause),
    }
    ExitCode::from(code)
}

fn execute(command: Command) -> Result<(), CommandError> {
    // This fails only if a crypto provider is already installed, and then that provider is used.
    let _ = crate::daemon::crypto_provider().install_default();
    // Planning passes and the webhook have their own threads. A single worker here leaves them a core during a
    // relist.
    let runtime = Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .map_err(CommandError::at_run_time)?;
    let outcome = match command {
        Command::Run(arguments) => runtime.block_on(run::execute(arguments)),
        Command::Plan(arguments) => runtime.block_on(plan::execute(arguments)),
        Command::Explain(arguments) => runtime.block_on(explain::execute(arguments)),
        Command::Export(arguments) => runtime.block_on(export::execute(arguments)),
        Command::Backtest(arguments) => runtime.block_on(backtest::execute(arguments)),
        Command::Report(arguments) => runtime.block_on(report::execute(arguments)),
        Command::Config(command) => config::execute(command),
        Command::CleanUp(arguments) => runtime.block_on(clean_up::execute(arguments)),
        Command::Completions { shell } => completions::script(shell, Cli::command()),
    };
    // Do not wait for blocking tasks, because a hung DNS lookup must not delay the exit.
    runtime.shutdown_background();
    outcome
}

/// Prints to stdout. A broken pipe, as when the output goes to `head`, is not an error.
fn print(text: &str) -> Result<(), CommandError> {
    match writeln!(io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(CommandError::at_run_time(error)),
        _ => Ok(()),
    }
}

fn print_diagnostic(severity: &str, message: impl Display) {
    let _ = writeln!(io::stderr(), "{severity}: {}", printable(&message.to_string()));
}

/// Parses a namespace argument. It must be a DNS label, because namespaces go into request paths.
fn namespace(text: &str) -> Result<Name, &'static str> {
    if is_dns_label(text) {
        Ok(text.into())
    } else {
        Err("a namespace has up to 63 lower-case letters, digits and inner dashes")
    }
}

fn period(text: &str) -> Result<Period, ValueError> {
    serde_json::Value::from(text).try_into()
}

/// Overrides the Prometheus URL in the settings with the value of `--prometheus`, if that was given.
fn with_prometheus_url(url: Option<&str>, mut settings: Settings) -> Result<Settings, CommandError> {
    let Some(url) = url else { return Ok(settings) };
    settings.recommender.prometheus.url =
        if url.contains("://") { url.into() } else { format!("http://{url}") };
    match settings.recommender.prometheus.contradictions().pop_first() {
        Some((key, rule)) => Err(CommandError::BadInput(format!("--prometheus: its {key} {rule}"))),
        None => Ok(settings),
    }
}

fn prometheus_failed(source: &PrometheusSettings, cause: &PrometheusError) -> CommandError {
    CommandError::AtRunTime(format!(
        "cannot read from Prometheus at {}: {cause}. From outside the cluster, use `kubectl port-forward` and \
         --prometheus; credentials go under recommender.prometheus in --config",
        source.url
    ))
}
