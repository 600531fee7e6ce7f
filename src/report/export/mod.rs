//! The proposed sizes as files for Git. `rounding` chooses the values, and `files` writes them.

mod files;
mod rounding;

use std::{collections::BTreeMap, fmt};

pub use self::files::{Format, HEADER};
use self::rounding::ContainerSize;
use super::{full_name, sizes::request_below_heap};
use crate::{
    api::{LowConfidence, Vpa},
    cluster::Cluster,
    config::Settings,
    model::{Name, Owner, PerResource, Resource, is_dns_label},
    recommend::Histories,
    sizing::{Sizer, Untouched},
};

#[derive(Default)]
pub struct Export {
    /// Each file's text, by its name.
    pub files: BTreeMap<String, String>,
    /// What was left out, and why.
    pub omissions: Vec<String>,
    /// What a reviewer of the files should know.
    pub warnings: Vec<String>,
    /// Two workloads that only their namespace tells apart, if there are any.
    pub namesakes: Option<[String; 2]>,
}

#[derive(Clone)]
enum Omission {
    CustomResource,
    Missing,
    InvalidName,
    Untouched(Untouched),
    LowConfidence(LowConfidence),
    ShortDemand,
    HasVpa(Name),
}

/// Why each resource's size is not sure enough to be written down.
type Doubts = PerResource<Option<Omission>>;

/// An exported request becomes the written one, from which a request under an HPA may fall by half again. So that
/// request is not exported before a whole day of demand is known.
fn doubts(settings: &Settings, histories: &Histories, vpa: &Vpa) -> Doubts {
    PerResource::from_fn(|resource| {
        let is_short = settings.is_sized_for_hpa(vpa, resource) && histories.has_short_demand(&vpa.key);
        settings
            .low_confidence(vpa, resource)
            .map(Omission::LowConfidence)
            .or(is_short.then_some(Omission::ShortDemand))
    })
}

impl Export {
    pub fn new(
        cluster: &Cluster,
        settings: &Settings,
        histories: &Histories,
        format: Format,
        is_shown: impl Fn(&Name) -> bool,
    ) -> Self {
        let (mut export, sizer) = (Self::default(), Sizer::new(cluster, settings).without_boosts());
        let governs = |vpa: &Vpa| {
            let winner = cluster.example_pod(&vpa.target).and_then(|pod| cluster.vpa_for(pod));
            winner.is_none_or(|winner| winner.key == vpa.key)
        };
        let mut by_name = BTreeMap::new();
        for vpa in cluster.vpas().filter(|vpa| is_shown(&vpa.key.namespace) && governs(vpa)) {
            let doubts = doubts(settings, histories, vpa);
            let sizes = check_target(cluster, &vpa.target, format).and_then(|()| match format {
                Format::Vpas(_) if !(vpa.is_stand_in() || vpa.is_generated() || files::is_exported(vpa)) => {
                    Err(Omission::HasVpa(vpa.key.name.clone()))
                }
                _ if let (Some(cause), Some(_)) = (&doubts.cpu, &doubts.memory) => Err(cause.clone()),
                _ => rounding::sizes(cluster, &sizer, vpa, &doubts),
            });
            match sizes {
                Ok(sizes) => {
                    if let Some(other) = by_name.insert((&vpa.target.kind, &vpa.target.key.name), &vpa.target)
                    {
                        export.namesakes = Some([other, &vpa.target].map(full_name));
                    }
                    let warning = |size: &ContainerSize| {
                        let (pod, request) = (
                            cluster.example_pod(&vpa.target)?,
                            size.resources.requests.get(Resource::Memory)?,
                        );
                        Some(format!(
                            "{}: {}",
                            full_name(&vpa.target),
                            request_below_heap(vpa, pod, &size.name, request)?
                        ))
                    };
                    export.warnings.extend(sizes.iter().filter_map(warning));
                    export.add(format, vpa, &sizes, &doubts)
                }
                Err(omission) => {
                    export.omissions.push(format!("{} is left out: {omission}", full_name(&vpa.target)))
                }
            }
        }
        export
    }

    fn add(&mut self, format: Format, vpa: &Vpa, sizes: &[ContainerSize], doubts: &Doubts) {
        for resource in Resource::ALL {
            self.omissions.extend(
                doubts[resource]
                    .as_ref()
                    .map(|it| format!("the {resource} of {} is left out: {it}", full_name(&vpa.target))),
            );
        }
        let Owner { kind, key } = &vpa.target;
        let name =
            format!("{}.{}.{}{}", key.namespace, kind.name().to_lowercase(), key.name, format.file_suffix());
        self.files.insert(name, format.text(vpa, sizes));
    }
}

/// The target's names become a file's name, and the cluster may have been read from files that no API server has checked.
fn check_target(
    cluster: &Cluster,
    target @ Owner { kind, key }: &Owner,
    format: Format,
) -> Result<(), Omission> {
    let kind_name = kind.name().to_lowercase();
    let mut labels = key.name.split('.').chain([&*key.namespace, &kind_name]);
    if !kind.is_built_in() && !matches!(format, Format::Values) {
        Err(Omission::CustomResource)
    } else if !cluster.has(target) {
        Err(Omission::Missing)
    } else if !labels.all(is_dns_label) || key.name.len() > MAX_NAME_BYTES {
        Err(Omission::InvalidName)
    } else {
        Ok(())
    }
}

impl fmt::Display for Omission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CustomResource => {
                f.write_str("it is a custom resource, whose fields plimsoll does not know; use -o values")
            }
            Self::Missing => f.write_str("it was not found; a custom resource is known only by its pods"),
            Self::InvalidName => f.write_str("its name cannot be a part of a file's name"),
            Self::Untouched(cause) => cause.fmt(f),
            Self::LowConfidence(cause) => cause.fmt(f),
            Self::ShortDemand => {
                f.write_str("an HPA scales on it, and no checkpoint has a day of its demand yet")
            }
            Self::HasVpa(name) => write!(f, "it has the VPA {name} already"),
        }
    }
}

/// A file's name may have 255 bytes, and holds the namespace and the kind too.
const MAX_NAME_BYTES: usize = 150;
