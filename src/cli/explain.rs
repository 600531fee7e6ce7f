//! `plimsoll explain`: shows the evidence and the decisions for one workload, pod or node.

use clap::Args;

use super::{CommandError, output::Output, snapshot::SnapshotArguments};
use crate::{
    model::Name,
    report::{Explanation, Subject},
};

#[derive(Args)]
#[command(after_help = "Examples:
  plimsoll explain deployment/web -n shop
  plimsoll explain pod/web-5d8f7c9b64-x7k2p
  plimsoll explain vpa/web -f dump.json")]
pub struct Arguments {
    /// A workload, VPA, pod or node, as kubectl would name it
    #[arg(value_name = "KIND/NAME", required = true, num_args = 1..=2)]
    subject: Vec<String>,
    /// The object's namespace [default: the namespace of the kubeconfig's context]
    #[arg(short, long, value_name = "NAMESPACE", value_parser = super::namespace)]
    namespace: Option<Name>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
    #[command(flatten)]
    source: SnapshotArguments,
}

pub async fn execute(
    Arguments { subject, namespace, output, source }: Arguments,
) -> Result<(), CommandError> {
    let written = subject.join("/");
    // Reject a malformed name before the slow read of the cluster.
    Subject::split(&written, &Name::default()).map_err(CommandError::bad_input)?;
    let mut snapshot = source.read(namespace.as_ref()).await?;
    let namespace = namespace.unwrap_or_else(|| snapshot.default_namespace());
    let subject = Subject::find(&snapshot.cluster, &written, &namespace).map_err(|problem| {
        let _ = snapshot.report_rejected();
        CommandError::bad_input(problem)
    })?;
    if let (Subject::Workload(target), None) = (&subject, subject.vpa(&snapshot.cluster)) {
        snapshot.add_stand_in(target);
    }
    // Other VPAs that lack a recommendation get one too, because their pods compete with this VPA's pods for
    // disruption budgets and for room on nodes.
    let own = subject.vpa(&snapshot.cluster).map(|vpa| &vpa.key);
    let vpas =
        snapshot.cluster.vpas().filter(|vpa| Some(&vpa.key) == own || vpa.status.containers().is_empty());
    snapshot.recommend(&source, vpas.cloned().collect()).await?;

    let vpa = subject.vpa(&snapshot.cluster);
    let evidence =
        vpa.map(|vpa| snapshot.histories.evidence(&snapshot.cluster, &snapshot.settings, vpa, snapshot.now));
    output.print(
        &Explanation::new(
            &snapshot.forecast(),
            &subject,
            &evidence.unwrap_or_default(),
            &snapshot.usage.samples,
        ),
        Explanation::document,
    )?;
    snapshot.report_rejected()
}
