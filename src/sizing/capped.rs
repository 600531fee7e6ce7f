//! The caps on a VPA's next pod, summed up for its status.

use super::{Sizer, Untouched};
use crate::{api::Vpa, model::joined};

pub struct Capped {
    pub reason: &'static str,
    pub message: String,
}

impl Sizer<'_> {
    /// `None` if a new pod would get the plain target, or if another VPA governs it.
    pub fn capped(&self, vpa: &Vpa) -> Option<Capped> {
        let governs = |pod: &_| self.cluster.vpa_for(pod).is_some_and(|winner| winner.key == vpa.key);
        let pod = self.cluster.example_pod(&vpa.target).filter(|pod| governs(pod))?;
        match self.size_under(vpa, pod) {
            // The last cap is the one that decided the value.
            Ok(sized) => {
                Some(Capped { reason: sized.caps.last()?.source.label(), message: joined(&sized.caps, "; ") })
            }
            Err(cause @ (Untouched::NoValidSize(_) | Untouched::UnreadableRule(..))) => {
                Some(Capped { reason: cause.label(), message: cause.to_string() })
            }
            Err(_) => None,
        }
    }
}
