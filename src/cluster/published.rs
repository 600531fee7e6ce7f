//! The leader's state and findings, as the cache holds them.

use std::{collections::BTreeMap, sync::Arc};

use super::Cluster;
use crate::{
    config::{CONFIG_MAP_NAME, Settings, SettingsError},
    model::Key,
    state::{History, PauseReason, State, StoredState, Updates},
};

/// Why a VPA's running pods keep the wrong size.
#[derive(Clone, Debug, PartialEq)]
pub struct BlockedUpdate {
    pub reason: &'static str,
    pub message: String,
}

impl Cluster {
    /// The state that decisions read. It is the stored state, except in the planner's own copy of the cache, which
    /// has the planner's latest state.
    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn updates(&self) -> &Updates {
        &self.state.updates
    }

    /// The content of the state ConfigMap, which is the state that every replica's webhook sees.
    pub fn stored(&self) -> &StoredState {
        &self.stored
    }

    /// Decodes the history of plimsoll's changes.
    pub fn history(&self) -> History {
        self.config_map(History::CONFIG_MAP).map(|map| History::read(map)).unwrap_or_default()
    }

    /// A stored copy of the last valid settings. They stay in force while the settings ConfigMap is invalid or
    /// missing.
    pub fn last_good_settings(&self) -> Option<&str> {
        self.config_map(State::CONFIG_MAP)?.data.get(State::LAST_GOOD_SETTINGS)
    }

    /// The settings that a process should start with. If the ConfigMap cannot be used, returns the error together
    /// with the last valid settings, if there are any.
    pub fn settings(&self) -> Result<Settings, (SettingsError, Option<Box<Settings>>)> {
        let config_map = self.config_map(CONFIG_MAP_NAME).map(|config_map| &**config_map);
        let copy = self.last_good_settings().map(Settings::parse);
        // A copy that cannot be read still shows that there were settings.
        let had_settings = copy.as_ref().is_some_and(|copy| !copy.as_ref().is_ok_and(Settings::is_default));
        Settings::from_config_map(config_map, had_settings)
            .map_err(|error| (error, copy.and_then(Result::ok).map(Box::new)))
    }

    /// A copy of the cache in which decisions read `state` instead of the stored state.
    pub fn with_state(&self, state: State) -> Self {
        Self { state: Arc::new(state), ..self.clone() }
    }

    /// The blocked update of each VPA, as of the updater's last pass. `None` before the updater's first pass.
    pub fn blocked_updates(&self) -> Option<&BTreeMap<Key, BlockedUpdate>> {
        self.blocked_updates.as_deref()
    }

    pub fn set_blocked_updates(&mut self, latest: Option<BTreeMap<Key, BlockedUpdate>>) {
        let earlier = std::mem::replace(&mut self.blocked_updates, latest.map(Arc::new)).unwrap_or_default();
        let latest = self.blocked_updates.clone().unwrap_or_default();
        let changed = earlier.keys().chain(latest.keys()).filter(|vpa| earlier.get(vpa) != latest.get(vpa));
        changed.for_each(|vpa| self.dirty_vpas.note(vpa.clone()));
    }

    pub(super) fn set_stored(&mut self, stored: Option<Arc<StoredState>>) {
        let earlier = std::mem::replace(&mut self.stored, stored.unwrap_or_default());
        self.state = self.stored.state.clone();
        let (updates, earlier) = (&self.state.updates, &earlier.state.updates);
        for vpa in updates.vpas.keys().chain(earlier.vpas.keys()) {
            if updates.pause(vpa, PauseReason::PodsRefused) != earlier.pause(vpa, PauseReason::PodsRefused)
                || updates.put_back(vpa) != earlier.put_back(vpa)
            {
                self.dirty_vpas.note(vpa.clone());
            }
        }
        // A suspected refusal can be tested only once it is stored, because the webhook then leaves the pods
        // unsized. A newly stored suspicion therefore counts as a refusal too.
        let suspicions =
            |updates: &Updates| updates.vpas.values().map(|record| record.suspicions.len()).sum::<usize>();
        self.refusal_count += u64::from(suspicions(updates) > suspicions(earlier));
    }
}
