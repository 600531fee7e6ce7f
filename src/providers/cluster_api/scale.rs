//! Writes a group's replica count, and the annotations that mark which Machines to delete.

use jiff::Timestamp;
use kube::{
    Client,
    api::Patch,
    core::{Request, request},
};
use serde_json::{Value, json};

use super::{id, members::Members};
use crate::{
    cluster::{Cluster, Kind},
    model::{Machine, MachineGroup, Name, ResizeError, root_cause, shortened},
    providers::ResizeRequest,
};

struct Writer<'a> {
    client: &'a Client,
    group: &'a MachineGroup,
    resize: ResizeRequest<'a>,
}

pub async fn resize(
    client: &Client,
    cluster: &Cluster,
    resize: ResizeRequest<'_>,
) -> Result<(), ResizeError> {
    let ResizeRequest { group: listed, to, to_remove, .. } = resize;
    let found = cluster.machine_groups().find(|(kind, group)| id(*kind, &group.key) == listed.id);
    let (kind, group) = found.ok_or(ResizeError::Changed)?;
    let writer = Writer { client, group, resize };
    // If the group has no surplus machines, any delete mark of plimsoll's is left over from a resize that never
    // took effect. Clear those marks, or Cluster API could delete the wrong machine.
    let mut stale = Vec::new();
    if to < listed.target && listed.present().count() <= listed.target as usize {
        let members = Members::of(cluster);
        let machines = members.machines(kind.address().kind, group).iter().map(|member| member.machine);
        let marked = machines.filter(|machine| {
            machine.deleted.is_none() && machine.delete_mark.as_deref().is_some_and(is_own_mark)
        });
        stale.extend(marked.map(|machine| machine.key.name.clone()));
    }
    writer.mark(&stale, Value::Null).await?;
    let scale = json!({"metadata": {"resourceVersion": listed.version}, "spec": {"replicas": to}});
    let written = async {
        writer.mark(to_remove, format!("{OWN_MARK_PREFIX}{:.0}", Timestamp::now()).into()).await?;
        writer
            .send(writer.collection(kind).patch_subresource(
                "scale",
                &group.key.name,
                &Default::default(),
                &Patch::Merge(scale),
            ))
            .await
    };
    let result = written.await;
    if matches!(result, Err(ResizeError::Changed | ResizeError::Refused(_))) {
        let _ = writer.mark(to_remove, Value::Null).await;
    }
    result
}

/// Whether plimsoll wrote this value of the delete annotation.
pub fn is_own_mark(mark: &str) -> bool {
    mark.starts_with(OWN_MARK_PREFIX)
}

impl Writer<'_> {
    /// Sets the delete annotation on these Machines, or with `Value::Null` removes it.
    async fn mark(&self, machines: &[Name], value: Value) -> Result<(), ResizeError> {
        for machine in machines {
            let mark = json!({"metadata": {"annotations": {Machine::DELETE_MARK: value}}});
            self.send(self.collection(Kind::Machine).patch(
                machine,
                &Default::default(),
                &Patch::Merge(mark),
            ))
            .await?;
        }
        Ok(())
    }

    fn collection(&self, kind: Kind) -> Request {
        let MachineGroup { api_version, key, .. } = self.group;
        Request::new(format!("/apis/{api_version}/namespaces/{}/{}", key.namespace, kind.address().plural))
    }

    async fn send(
        &self,
        request: Result<hyper::Request<Vec<u8>>, request::Error>,
    ) -> Result<(), ResizeError> {
        let request = request.map_err(|error| ResizeError::Refused(error.to_string()))?;
        self.resize.check_lease()?;
        self.client.request_text(request).await.map(drop).map_err(|error| match error {
            kube::Error::Api(status) => match status.code {
                404 | 409 => ResizeError::Changed,
                400..429 => ResizeError::Refused(shortened(&status.message)),
                _ => ResizeError::Transient(shortened(&status.message)),
            },
            other => ResizeError::Transient(root_cause(&other)),
        })
    }
}

const OWN_MARK_PREFIX: &str = "plimsoll ";
