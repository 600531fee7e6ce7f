//! What the actors tell each other through the cache.

use std::{collections::BTreeMap, sync::Arc};

use super::Cluster;
use crate::{
    config::{CONFIG_MAP_NAME, Settings, SettingsError},
    model::{ConfigMap, Key, NodeGroups},
    state::{Mishap, State, Updates},
};

/// Why a VPA's running pods keep the wrong size.
#[derive(Clone, Debug, PartialEq)]
pub struct Blockage {
    pub reason: &'static str,
    pub message: String,
}

impl Cluster {
    /// The scaler's part of the state ConfigMap.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// The updater's part of it.
    pub fn updates(&self) -> &Updates {
        &self.updates
    }

    /// The stored copy of the settings that stay in force while the ConfigMap's are invalid or missing.
    pub fn last_good_settings(&self) -> Option<&str> {
        self.config_map(State::CONFIG_MAP)?.data.get(State::LAST_GOOD_SETTINGS)
    }

    /// The ConfigMap's settings for a program that has just started, or else the fault in them with the
    /// last good ones.
    pub fn settings(&self) -> Result<Settings, (SettingsError, Option<Box<Settings>>)> {
        let config_map = self.config_map(CONFIG_MAP_NAME).map(|config_map| &**config_map);
        let copy = self.last_good_settings().map(Settings::parse);
        // A copy that cannot be read still shows that there were settings.
        let had_settings = copy.as_ref().is_some_and(|copy| !copy.as_ref().is_ok_and(Settings::is_default));
        Settings::from_config_map(config_map, had_settings)
            .map_err(|fault| (fault, copy.and_then(Result::ok).map(Box::new)))
    }

    /// The groups of the providers that only the leader asks.
    pub fn published_groups(&self) -> Option<&NodeGroups> {
        self.published_groups.as_deref()
    }

    pub fn with_published_groups(&self, groups: NodeGroups) -> Self {
        Self { published_groups: Some(Arc::new(groups)), ..self.clone() }
    }

    /// This cache as it will be once `state` is published.
    pub fn with_state(&self, state: State) -> Self {
        Self { state: Arc::new(state), ..self.clone() }
    }

    pub fn with_updates(&self, updates: Updates) -> Self {
        Self { updates: Arc::new(updates), ..self.clone() }
    }

    /// By VPA, as of the updater's last pass. `None` before its first.
    pub fn blockages(&self) -> Option<&BTreeMap<Key, Blockage>> {
        self.blockages.as_deref()
    }

    pub fn set_blockages(&mut self, latest: Option<BTreeMap<Key, Blockage>>) {
        let earlier = std::mem::replace(&mut self.blockages, latest.map(Arc::new)).unwrap_or_default();
        let latest = self.blockages.clone().unwrap_or_default();
        let changed = earlier.keys().chain(latest.keys()).filter(|vpa| earlier.get(vpa) != latest.get(vpa));
        changed.for_each(|vpa| self.dirty_vpas.note(vpa.clone()));
    }

    pub(super) fn read_state(&mut self, config_map: Option<&ConfigMap>) {
        let state: State = config_map.map(|it| it.state(State::KEY)).unwrap_or_default();
        let updates: Updates = config_map.map(|it| it.state(Updates::KEY)).unwrap_or_default();
        self.scaler_news += u64::from(updates.demands().ne(self.updates.demands()));
        self.updater_news += u64::from(state.replies != self.state.replies);
        let [drains, earlier] = [&state, &self.state].map(|it| it.removals.draining().map(|(node, _)| node));
        self.updater_news += u64::from(drains.ne(earlier));
        for vpa in updates.vpas.keys().chain(self.updates.vpas.keys()) {
            if updates.pause(vpa, Mishap::PodsRefused) != self.updates.pause(vpa, Mishap::PodsRefused) {
                self.dirty_vpas.note(vpa.clone());
            }
        }
        let suspicions =
            |updates: &Updates| updates.vpas.values().map(|it| it.suspicions.len()).sum::<usize>();
        self.updater_news += u64::from(suspicions(&updates) > suspicions(&self.updates));
        self.published_groups = config_map.and_then(|it| it.state(NodeGroups::KEY));
        (self.state, self.updates) = (Arc::new(state), Arc::new(updates));
    }
}
