//! `admission.k8s.io/v1` reviews. The objects inside stay raw until they are needed.

use base64::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use super::DecodeError;

#[derive(Deserialize)]
pub struct Review<'a> {
    #[serde(borrow)]
    pub request: Request<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request<'a> {
    pub uid: String,
    pub kind: RequestKind,
    pub operation: String,
    #[serde(default)]
    pub dry_run: bool,
    #[serde(borrow)]
    pub object: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub struct RequestKind {
    #[serde(default)]
    pub group: String,
    pub kind: String,
}

/// One `add` of a JSON patch. On a member that exists, `add` replaces the value.
#[derive(Debug, PartialEq, Serialize)]
#[serde(tag = "op", rename = "add")]
pub struct Add {
    pub path: String,
    pub value: Value,
}

pub enum Response {
    Allow,
    Patch(Vec<Add>),
    Deny(Vec<DecodeError>),
}

impl Response {
    /// The review that answers the request with this `uid`.
    pub fn into_review(self, uid: &str) -> Value {
        let response = match self {
            Self::Allow => json!({"uid": uid, "allowed": true}),
            Self::Patch(patch) => json!({
                "uid": uid,
                "allowed": true,
                "patchType": "JSONPatch",
                "patch": BASE64_STANDARD.encode(json!(patch).to_string()),
            }),
            Self::Deny(errors) => json!({
                "uid": uid,
                "allowed": false,
                "status": {"code": 422, "reason": "Invalid", "message": crate::model::joined(&errors, "; ")},
            }),
        };
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    }
}
