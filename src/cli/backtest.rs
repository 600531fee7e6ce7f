//! `plimsoll backtest`: replays recorded usage through the models, and scores them.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use clap::{
    Args,
    builder::{PossibleValuesParser, TypedValueParser},
};
use jiff::Timestamp;

use super::{
    CommandError,
    output::{Output, progress},
    period, print_diagnostic, prometheus_failed, with_prometheus_url,
};
use crate::{
    actors,
    api::Model,
    config::{Period, Settings},
    feed::traces,
    model::{Name, PerResource, TracePoint, counted, joined, rough_duration},
    recommend::{
        Estimate,
        hpa::{self, replay::WrittenService},
        replay::{self, ReplayTotals},
    },
    report::{Backtest, HpaBacktest, ScoredTrace},
    usage::prometheus,
};

#[derive(Args)]
#[command(after_help = "Examples:
  plimsoll backtest traces/
  plimsoll backtest --prometheus http://127.0.0.1:9090 -n shop --since 14d
  plimsoll backtest web.csv --model adaptive --emit out/")]
pub struct Arguments {
    /// CSV with the columns timestamp,cpu_cores,memory_bytes: a file, plain or gzipped, a folder, or - for stdin
    #[arg(value_name = "PATH", required_unless_present = "prometheus")]
    paths: Vec<PathBuf>,
    /// Replay every container that this Prometheus has usage data for
    #[arg(long, value_name = "URL", conflicts_with = "paths")]
    prometheus: Option<String>,
    /// With --prometheus: only these namespaces [default: all]
    #[arg(short, long = "namespace", value_name = "NAMESPACE", value_delimiter = ',', value_parser = super::namespace, conflicts_with = "paths")]
    namespaces: Vec<Name>,
    /// With --prometheus: how far back to look [default: recommender.prometheus.length, 8d]
    #[arg(long, value_name = "DURATION", value_parser = period, conflicts_with = "paths")]
    since: Option<Period>,
    /// Replay only this model [default: all, side by side]
    #[arg(long = "model", value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(Model::ALL.map(Model::name)).try_map(|name| name.parse::<Model>()))]
    models: Vec<Model>,
    /// Write DIR/NAME.csv for each trace, with the recommendation after each sample
    #[arg(long, value_name = "DIR")]
    emit: Option<PathBuf>,
    /// Take each trace as the total usage of a service under this HPA, as in min=4,max=20,target=70,cpu=1,memory=1Gi
    #[arg(long, value_name = "SPEC", value_parser = super::hpa_argument::parse, conflicts_with_all = ["prometheus", "models", "emit"])]
    hpa: Option<WrittenService>,
    /// Use these settings instead of the defaults
    #[arg(long, env = "PLIMSOLL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
}

struct Replay {
    /// A copy of the settings for each model to replay.
    settings: Vec<Settings>,
    emit: Option<PathBuf>,
    scored: Vec<ScoredTrace>,
    hpa: Option<WrittenService>,
    scored_under_hpa: HpaBacktest,
    /// The names of the traces that end within the warm-up, and so get no score.
    too_short: Vec<String>,
}

pub async fn execute(arguments: Arguments) -> Result<(), CommandError> {
    let settings = arguments.config.as_deref().map_or(Ok(Settings::default()), actors::settings::read_file);
    let mut settings = settings.map_err(CommandError::bad_input)?;
    settings.recommender.prometheus.length =
        arguments.since.unwrap_or(settings.recommender.prometheus.length);
    let settings = with_prometheus_url(arguments.prometheus.as_deref(), settings)?;
    let mut replay = Replay::new(&arguments, &settings)?;
    let errors = match arguments.prometheus {
        Some(_) => replay.prometheus(&settings, &arguments.namespaces).await.map(|()| Vec::new())?,
        None => replay.files(&arguments.paths)?,
    };

    let Replay { scored, scored_under_hpa, too_short, emit, .. } = replay;
    let unscored = too_short.first().map(|first| {
        let (count, warm_up) = (counted(too_short.len(), "trace"), rough_duration(replay::WARM_UP));
        format!("no score for {count} shorter than the warm-up of {warm_up}, such as {first}")
    });
    if !scored.is_empty() {
        arguments.output.print(&Backtest::new(&scored), Backtest::document)?;
    } else if !scored_under_hpa.is_empty() {
        arguments.output.print(&scored_under_hpa, HpaBacktest::document)?;
    }
    errors.iter().for_each(|error| print_diagnostic("error", error));
    match unscored {
        Some(unscored) if scored.is_empty() && scored_under_hpa.is_empty() && emit.is_none() => {
            return Err(CommandError::BadInput(unscored));
        }
        unscored => unscored.into_iter().for_each(|message| print_diagnostic("warning", message)),
    }
    match errors.len() {
        0 => Ok(()),
        count => Err(CommandError::BadInput(format!("{} could not be read", counted(count, "file")))),
    }
}

impl Replay {
    fn new(
        Arguments { models, emit, hpa, .. }: &Arguments,
        settings: &Settings,
    ) -> Result<Self, CommandError> {
        let default_models =
            if emit.is_some() { vec![settings.recommender.model] } else { Model::ALL.into() };
        let is_wanted = |model: &Model| {
            if models.is_empty() { default_models.contains(model) } else { models.contains(model) }
        };
        let with_model = |model| {
            let mut settings = settings.clone();
            settings.recommender.model = model;
            settings
        };
        let settings: Vec<_> = Model::ALL.into_iter().filter(is_wanted).map(with_model).collect();
        if emit.is_some() && settings.len() > 1 {
            return Err(CommandError::bad_input("--emit writes one model's figures; give one --model"));
        }
        Ok(Self {
            settings,
            emit: emit.clone(),
            scored: Vec::new(),
            hpa: *hpa,
            scored_under_hpa: HpaBacktest::default(),
            too_short: Vec::new(),
        })
    }

    /// Replays every trace under these paths. Returns an error message for each file that could not be read.
    fn files(&mut self, paths: &[PathBuf]) -> Result<Vec<String>, CommandError> {
        let (found, mut errors) = (traces::find(paths).map_err(CommandError::bad_input)?, Vec::new());
        for (name, path) in &found {
            let emitted =
                self.emit.as_ref().and_then(|folder| folder.join(format!("{name}.csv")).canonicalize().ok());
            if emitted.is_some() && emitted == path.canonicalize().ok() {
                return Err(CommandError::BadInput(format!(
                    "--emit would overwrite {}; name another folder",
                    path.display()
                )));
            }
        }
        for (name, path) in progress("Replaying", found.len()).wrap_iter(found.into_iter()) {
            match traces::read(&path) {
                Ok(traces::Trace { points, gaps }) => {
                    if let Some(first) = gaps.first() {
                        let (path, rows) = (path.display(), counted(gaps.len(), "row"));
                        print_diagnostic(
                            "warning",
                            format!("{path}: leaving out {rows} with a missing value, first at line {first}"),
                        );
                    }
                    self.add(name, &points)?
                }
                Err(error) => errors.push(error.to_string()),
            }
        }
        Ok(errors)
    }

    async fn prometheus(&mut self, settings: &Settings, namespaces: &[Name]) -> Result<(), CommandError> {
        let (source, now) = (&settings.recommender.prometheus, Timestamp::now().as_second());
        let (period, failed) =
            (now - source.length.0.as_secs().max(1)..now, |error| prometheus_failed(source, &error));
        let found = prometheus::traces::find(source, namespaces, &period).await.map_err(failed)?;
        if found.is_empty() {
            return Err(CommandError::AtRunTime(format!(
                "Prometheus has no {} series that match {} in those namespaces and that period; \
                 check recommender.prometheus in --config",
                source.series.memory, source.matchers
            )));
        }
        for recorded in progress("Replaying", found.len()).wrap_iter(found.into_iter()) {
            let points = recorded.read(source, &period).await.map_err(failed)?;
            self.add(recorded.name, &points)?;
        }
        Ok(())
    }

    fn add(&mut self, name: String, points: &[TracePoint]) -> Result<(), CommandError> {
        if let Some((service, settings)) = self.hpa.zip(self.settings.first()) {
            match hpa::replay::replay(points, service, settings) {
                totals if totals[0].hours > 0.0 => self.scored_under_hpa.add(name, totals),
                _ => self.too_short.push(name),
            }
            return Ok(());
        }
        for settings in &self.settings {
            let estimates = replay::recommendations(points, settings);
            if let Some(folder) = &self.emit {
                emit(folder, &name, points, &estimates).map_err(|error| {
                    CommandError::AtRunTime(format!("--emit {}: {error}", folder.display()))
                })?;
            }
            match replay::score(points, &estimates, settings) {
                ReplayTotals { traces: 0, .. } if self.too_short.last() == Some(&name) => {}
                ReplayTotals { traces: 0, .. } => self.too_short.push(name.clone()),
                totals => self.scored.push(ScoredTrace {
                    name: name.clone(),
                    model: settings.recommender.model,
                    totals,
                }),
            }
        }
        Ok(())
    }
}

fn emit(
    folder: &Path,
    name: &str,
    points: &[TracePoint],
    estimates: &[PerResource<Estimate>],
) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = BufWriter::new(File::create(folder.join(format!("{name}.csv")))?);
    writeln!(file, "timestamp,target_cpu,target_mem,lower_cpu,lower_mem,upper_cpu,upper_mem")?;
    for (point, PerResource { cpu, memory }) in points.iter().zip(estimates) {
        let row = [
            point.time.as_second(),
            cpu.target,
            memory.target,
            cpu.lower,
            memory.lower,
            cpu.upper,
            memory.upper,
        ];
        writeln!(file, "{}", joined(row, ","))?;
    }
    file.flush()
}
