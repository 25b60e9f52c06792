//! A routing profile: how often each expert was picked. `docs/placement.md` specifies the file.

use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use strata_plan::{Plan, Role};

const VERSION: u32 = 1;
const MAX_BYTES: u64 = 64 << 20;
const REMEDY: &str = "leave out --routing, and write a new profile with --save-routing";

#[derive(Serialize, Deserialize)]
pub struct Routing {
    routing_profile: u32,
    /// By the name of each layer's experts.
    picks: BTreeMap<String, Vec<u64>>,
}

#[derive(Deserialize)]
struct Version {
    routing_profile: u32,
}

impl Routing {
    pub(super) fn new(layers: impl Iterator<Item = (String, Vec<u64>)>) -> Self {
        Self { routing_profile: VERSION, picks: layers.collect() }
    }

    /// Refuses a profile that lacks any of the layers that the plan has slots for, other than the draft block.
    pub fn read(path: &Path, plan: &Plan) -> Result<Self> {
        let refuse = |cause: String| Error::file(path, format!("{cause}; {REMEDY}"));
        let mut text = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES).read_to_end(&mut text))
            .map_err(|error| refuse(format!("cannot read the routing profile: {error}")))?;
        let malformed = |error| refuse(format!("it is not a routing profile: {error}"));
        let Version { routing_profile: version } = serde_json::from_slice(&text).map_err(malformed)?;
        if version != VERSION {
            return Err(refuse(format!(
                "it is a routing profile of version {version}, and this program reads {VERSION}"
            )));
        }
        let routing: Self = serde_json::from_slice(&text).map_err(malformed)?;
        for buffer in &plan.buffers {
            let Role::Slots { experts, slot_bytes } = buffer.role else { continue };
            let weight = &plan.buffers[experts.index()];
            let (name, wanted) = (&weight.name, weight.bytes / u64::from(slot_bytes));
            let found = routing.counts(name).map_or(0, <[_]>::len);
            if found as u64 != wanted && !(found == 0 && super::is_drafts(plan, experts)) {
                return Err(refuse(format!("it has {found} counts for `{name}`, and this model {wanted} experts")));
            }
        }
        Ok(routing)
    }

    pub(super) fn counts(&self, layer: &str) -> Option<&[u64]> {
        self.picks.get(layer).map(Vec::as_slice)
    }

    /// The file appears by rename, so a process that is killed leaves the last one whole.
    pub(super) fn write(&self, path: &Path) -> Result<()> {
        strata_command::staged::write(path, &serde_json::to_vec(self).expect("plain records serialise"))
    }
}
