//! Which devices match a request. A selector is slow to evaluate, so each result is kept.

use std::{cell::RefCell, sync::Arc};

use foldhash::HashMap;

use super::{DeviceProblem, problem::quoted, selector::Selector};
use crate::{
    cluster::Cluster,
    model::{Device, DeviceSelector, ExactRequest, Name},
};

pub struct Matcher<'a> {
    cluster: &'a Cluster,
    /// By the selector's text.
    selectors: RefCell<HashMap<Name, Results>>,
}

struct Results {
    selector: Result<Selector, Name>,
    /// By the device's address. The entry holds the device, so that no other device gets that address.
    by_device: HashMap<*const Device, (Arc<Device>, Result<bool, Name>)>,
}

#[derive(PartialEq)]
pub enum Match<'r> {
    Yes,
    OtherClass,
    /// Holds the first of the request's selectors that the device fails.
    NotSelected(&'r Name),
    Tainted,
}

impl<'a> Matcher<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, selectors: RefCell::default() }
    }

    pub fn check<'r>(
        &self,
        request: &'r ExactRequest,
        driver: &str,
        device: &Arc<Device>,
    ) -> Result<Match<'r>, DeviceProblem> {
        let name = &request.device_class_name;
        let class = self
            .cluster
            .device_class(name)
            .ok_or_else(|| DeviceProblem::Missing("DeviceClass", name.clone()))?;
        Ok(if self.first_failed(&class.selectors, driver, device)?.is_some() {
            Match::OtherClass
        } else if let Some(selector) = self.first_failed(&request.selectors, driver, device)? {
            Match::NotSelected(selector)
        } else if device.taints.iter().all(|taint| request.tolerates(taint)) {
            Match::Yes
        } else {
            Match::Tainted
        })
    }

    fn first_failed<'s>(
        &self,
        selectors: &'s [DeviceSelector],
        driver: &str,
        device: &Arc<Device>,
    ) -> Result<Option<&'s Name>, DeviceProblem> {
        let mut known = self.selectors.borrow_mut();
        for text in selectors.iter().map(DeviceSelector::expression) {
            let Results { selector, by_device } = known.entry(text.clone()).or_insert_with(|| Results {
                selector: Selector::compile(text),
                by_device: HashMap::default(),
            });
            let evaluate = || selector.as_ref().map_err(Clone::clone)?.matches(driver, device);
            match &by_device.entry(Arc::as_ptr(device)).or_insert_with(|| (device.clone(), evaluate())).1 {
                Ok(true) => {}
                Ok(false) => return Ok(Some(text)),
                Err(cause) => {
                    let cause = format!("{} fails on a device of {driver}: {cause}", quoted(text));
                    return Err(DeviceProblem::Unjudged(cause.into()));
                }
            }
        }
        Ok(None)
    }
}
