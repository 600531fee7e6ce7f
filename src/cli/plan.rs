//! `plimsoll plan`: fills a cache once, from files or a cluster, and prints the decisions.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use clap::{Args, ValueEnum};
use futures_util::future::try_join_all;
use jiff::Timestamp;

use super::{ClusterArguments, Failed, complain, print};
use crate::{
    actors,
    api::yaml,
    cluster::{Cluster, Kind, Record},
    config::{CONFIG_MAP_NAME, ClusterApiSettings, Settings},
    disruption::Facts,
    feed::{self, Connection, FeedState, Store, files},
    model::{Name, ResizeSupport, counted, joined},
    providers::cluster_api,
    recommend::Histories,
    report::Plan,
    sizing::Sizer,
    usage::{self, Reading},
};

#[derive(Args)]
pub struct Arguments {
    /// Read manifests or `kubectl get -o yaml|json` dumps instead of a cluster: a file, a folder, or - for stdin
    #[arg(short, long = "filename", value_name = "PATH")]
    files: Vec<PathBuf>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
    /// Plan with these settings instead of the ConfigMap's
    #[arg(long, env = "PLIMSOLL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    cluster: ClusterArguments,
    /// The daemon's namespace, which holds its ConfigMap
    #[arg(long, env = "PLIMSOLL_NAMESPACE", value_name = "NAMESPACE", default_value = "plimsoll", value_parser = super::namespace)]
    plimsoll_namespace: Name,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Table,
    Json,
    Yaml,
}

struct Input {
    cluster: Cluster,
    settings: Settings,
    usage: Reading,
    resizing: ResizeSupport,
    /// Faulty objects in files. The plan is printed without them, and the command then fails.
    rejected: Vec<String>,
}

pub async fn execute(arguments: Arguments) -> Result<(), Failed> {
    let mut input =
        if arguments.files.is_empty() { from_cluster(&arguments).await? } else { from_files(&arguments)? };
    let now = Timestamp::now();
    recommend_where_nobody_has(&mut input, now);
    input.cluster.upstream(&input.settings, now).into_iter().for_each(|it| complain("warning", it));
    let mut facts = Facts { resizing: input.resizing, ..Facts::default() };
    facts.measure(&input.usage.samples);
    let plan = Plan::new(&input.cluster, &input.settings, &facts, now);
    print(&match arguments.output {
        Output::Table => plan.to_string(),
        Output::Json => serde_json::to_string_pretty(&plan).map_err(Failed::at_run_time)?,
        Output::Yaml => yaml::to_string(&plan).map_err(Failed::at_run_time)?,
    })?;

    input.rejected.iter().for_each(|rejection| complain("error", rejection));
    match input.rejected.len() {
        0 => Ok(()),
        count => Err(Failed::BadInput(format!("the plan leaves out {}", counted(count, "faulty object")))),
    }
}

fn from_files(arguments: &Arguments) -> Result<Input, Failed> {
    let files::Loaded { cluster, usage, rejected } =
        files::load(&arguments.files, arguments.plimsoll_namespace.clone()).map_err(Failed::bad_input)?;
    let missing: BTreeSet<_> = cluster.pods().filter_map(|pod| cluster.missing_controller(pod)).collect();
    if !missing.is_empty() {
        let examples = joined(missing.iter().take(3), ", ");
        complain(
            "warning",
            format!("some pods belong to controllers that the files lack, such as {examples}; add those"),
        );
    }
    Ok(Input {
        settings: settings(arguments, &cluster)?,
        cluster,
        usage: Reading::of(usage),
        resizing: ResizeSupport::Full,
        rejected,
    })
}

async fn from_cluster(arguments: &Arguments) -> Result<Input, Failed> {
    let ClusterArguments { kubeconfig, context } = &arguments.cluster;
    let connection =
        Connection::open(kubeconfig.as_deref(), context.as_deref()).await.map_err(Failed::at_run_time)?;
    let store = Store::new(arguments.plimsoll_namespace.clone());
    try_join_all(Kind::CORE.iter().map(|kind| list(&store, &connection, *kind, None))).await?;
    let settings = settings(arguments, &store.snapshot())?;
    if settings.nodes.cluster_api.enabled {
        read_groups(&store, &connection, &settings.nodes.cluster_api).await?;
    }
    let targets = store.snapshot().vpas().map(|vpa| vpa.target.clone()).collect();
    feed::read_scales(&store, &connection.client, targets).await;
    let cluster = store.snapshot();
    let usage = usage::read(&connection.client, &cluster, &settings, None).await;
    for (kind, key, error) in cluster.unreadable() {
        complain("warning", format!("ignoring {kind} {key}: {error}"));
    }
    let resizing = feed::resize_support(&connection.client).await.map_err(Failed::at_run_time)?;
    Ok(Input { cluster, settings, usage, resizing, rejected: Vec::new() })
}

async fn read_groups(store: &Store, own: &Connection, provider: &ClusterApiSettings) -> Result<(), Failed> {
    let management = match &*provider.kubeconfig {
        "" => own.clone(),
        path => Connection::open(Some(Path::new(path)), None).await.map_err(|error| {
            Failed::AtRunTime(format!(
                "nodes.clusterApi.kubeconfig: {error}. With --config, the settings can name a file of yours"
            ))
        })?,
    };
    let lists = Kind::CLUSTER_API.iter().chain(Kind::OPTIONAL).map(|&kind| match kind.is_cluster_api() {
        true => list(store, &management, kind, provider.only_namespace()),
        false => list(store, own, kind, None),
    });
    try_join_all(lists).await?;
    feed::read_infrastructure(store, &management.client, cluster_api::templates(&store.snapshot(), provider))
        .await;
    Ok(())
}

async fn list(
    store: &Store,
    connection: &Connection,
    kind: Kind,
    namespace: Option<&Name>,
) -> Result<(), Failed> {
    match feed::list_into(store, &connection.client, kind, namespace).await {
        Err(failure) if !(failure.is(404) && Kind::OPTIONAL.contains(&kind)) => {
            Err(Failed::at_run_time(FeedState::Failing(kind, failure)))
        }
        _ => Ok(()),
    }
}

fn settings(arguments: &Arguments, cluster: &Cluster) -> Result<Settings, Failed> {
    match &arguments.config {
        Some(path) => actors::settings::read_file(path).map_err(Failed::bad_input),
        None => Settings::from_config_map(cluster.config_map(CONFIG_MAP_NAME).map(|map| &**map))
            .map_err(|error| Failed::BadInput(format!("ConfigMap {CONFIG_MAP_NAME}: {error}"))),
    }
}

/// A VPA without a recommendation gets, in this copy of the cache only, the status that the
/// daemon's first pass would write.
fn recommend_where_nobody_has(Input { cluster, settings, usage, .. }: &mut Input, now: Timestamp) {
    let before = cluster.clone();
    let (mut histories, sizer) = (Histories::default(), Sizer::new(&before, settings));
    histories.observe_kills(&before, settings, 0, now);
    histories.observe(&before, settings, &usage.samples, now);
    for vpa in before.vpas().filter(|vpa| settings.recommends_for(vpa) && vpa.status.containers().is_empty())
    {
        let status = histories.status(&before, settings, vpa, usage.failure_in(&vpa.key.namespace), now);
        cluster.apply(Kind::Vpa, Record::Vpa(sizer.with_status(vpa, status, now)));
    }
}
