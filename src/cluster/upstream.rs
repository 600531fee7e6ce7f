//! Whether the Vertical Pod Autoscaler's own programs are at work in the cluster.

use std::fmt;

use jiff::{SignedDuration, Timestamp};

use super::Cluster;
use crate::{
    config::Settings,
    model::{Component, Key, Lease, joined},
};

/// The signs of them, of which there is at least one. Beside them plimsoll only watches.
#[derive(Clone, Debug, PartialEq)]
pub struct Upstream(Vec<Sign>);

#[derive(Clone, Debug, PartialEq)]
enum Sign {
    Pod(Component, Key),
    Lease(Key),
}

impl Cluster {
    /// A recommender under another name serves other VPAs, and does not count.
    pub fn upstream(&self, settings: &Settings, now: Timestamp) -> Option<Upstream> {
        let pods = self.upstream_pods.values().filter_map(|pod| match pod.spec.upstream.clone()? {
            Component::Recommender(name) if name != settings.recommender.name => None,
            component => Some(Sign::Pod(component, pod.key.clone())),
        });
        let leases = self.plain.leases.values().filter(|lease| {
            &*lease.key.name == Lease::NAME
                && lease.renewed.is_some_and(|renewed| now.duration_since(renewed) < LEASE_LAPSE)
        });
        let signs: Vec<_> = pods.chain(leases.map(|lease| Sign::Lease(lease.key.clone()))).collect();
        (settings.yield_to_upstream && !signs.is_empty()).then_some(Upstream(signs))
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let signs = self.0.iter().take(6).map(|sign| match sign {
            Sign::Pod(component, pod) => format!("its {component} runs as pod {pod}"),
            Sign::Lease(lease) => format!("Lease {lease} is being renewed"),
        });
        write!(
            f,
            "the upstream VPA is active ({}), so plimsoll writes no status or checkpoint and changes no pod; \
             delete upstream's Deployments to hand over",
            joined(signs, ", ")
        )
    }
}

/// Three missed renewals.
const LEASE_LAPSE: SignedDuration = SignedDuration::from_secs(30);

#[cfg(test)]
mod tests {
    use crate::cluster::fixture::{Draft, World, object, pod};

    fn is_active(world: &World) -> bool {
        world.cluster.upstream(&world.settings, world.now).is_some()
    }

    #[test]
    fn upstream_is_known_by_its_image_or_its_stock_name_unless_it_serves_other_vpas() {
        let running = |name, image: &str, arguments: &[&str]| -> Draft {
            pod(name).with("spec.containers.0.image", image).with("spec.containers.0.args", arguments)
        };
        for (pod, expected) in [
            (running("p", "registry.k8s.io/autoscaling/vpa-updater:1.7.1", &[]), true),
            (running("p", "mirror:5000/vpa-recommender@sha256:00", &["--v", "4"]), true),
            (running("vpa-recommender-5d8f-x2", "release@sha256:00", &[]), true),
            (running("p", "vpa-recommender", &["--recommender-name", "frugal"]), false),
            (running("p", "vpa-updater", &[]).with("status.phase", "Failed"), false),
            (running("recommender", "shop/recommender", &[]), false),
        ] {
            let mut world = World::default();
            assert_eq!(is_active(world.add(pod.clone())), expected, "{pod:?}");
            assert!(!is_active(world.configure("yieldToUpstream: false")));
        }
    }

    #[test]
    fn a_lease_counts_until_it_lapses() {
        let mut world = World::default();
        let lease = object("coordination.k8s.io/v1", "Lease", "vpa-admission-controller");
        world.add(lease.with("spec.renewTime", world.now));
        assert!(is_active(world.advance("29s")));
        assert!(!is_active(world.advance("1s")));
    }
}
