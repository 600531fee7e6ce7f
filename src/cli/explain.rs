//! `plimsoll explain`: one workload's, pod's or node's story.

use clap::Args;

use super::{Failed, output::Output, scene::Source};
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
    /// Its namespace [default: that of the kubeconfig's context]
    #[arg(short, long, value_name = "NAMESPACE", value_parser = super::namespace)]
    namespace: Option<Name>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
    #[command(flatten)]
    source: Source,
}

pub async fn execute(Arguments { subject, namespace, output, source }: Arguments) -> Result<(), Failed> {
    let written = subject.join("/");
    Subject::split(&written, &Name::default()).map_err(Failed::bad_input)?;
    let mut scene = source.read().await?;
    let namespace = namespace.unwrap_or_else(|| scene.default_namespace());
    let subject = Subject::find(&scene.cluster, &written, &namespace).map_err(|problem| {
        let _ = scene.report_faults();
        Failed::bad_input(problem)
    })?;
    if let (Subject::Workload(target), None) = (&subject, subject.vpa(&scene.cluster)) {
        scene.add_stand_in(target);
    }
    // Other VPAs' pods compete with this one's for budgets and room.
    let own = subject.vpa(&scene.cluster).map(|vpa| &vpa.key);
    let vpas = scene.cluster.vpas().filter(|vpa| Some(&vpa.key) == own || vpa.status.containers().is_empty());
    scene.recommend(&source, vpas.cloned().collect()).await?;

    let vpa = subject.vpa(&scene.cluster);
    let evidence = vpa.map(|vpa| scene.histories.evidence(&scene.cluster, &scene.settings, vpa, scene.now));
    output.print(
        &Explanation::new(&scene.forecast(), &subject, &evidence.unwrap_or_default()),
        Explanation::document,
    )?;
    scene.report_faults()
}
