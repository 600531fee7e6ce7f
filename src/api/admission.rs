//! `admission.k8s.io/v1` reviews. The objects inside stay raw until they are needed.

use base64::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use super::{FieldError, validation::Findings};
use crate::model::joined;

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
    #[serde(borrow)]
    pub old_object: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub struct RequestKind {
    #[serde(default)]
    pub group: String,
    pub kind: String,
}

/// One step of a JSON patch. On a member that exists, `add` replaces the value.
#[derive(Debug, PartialEq, Serialize)]
#[serde(tag = "op", rename_all = "lowercase")]
pub enum Operation {
    Add { path: String, value: Value },
    Remove { path: String },
}

pub enum Response {
    Allow,
    Patch(Vec<Operation>),
    /// Denies if there are errors.
    Judge(Findings),
}

impl Response {
    /// The review that answers the request with this `uid`.
    pub fn into_review(self, uid: &str) -> Value {
        let mut response = json!({"uid": uid, "allowed": true});
        match self {
            Self::Allow => {}
            Self::Patch(patch) => {
                response["patchType"] = "JSONPatch".into();
                response["patch"] = BASE64_STANDARD.encode(json!(patch).to_string()).into();
            }
            Self::Judge(Findings { errors, warnings }) => {
                response["warnings"] = warnings.iter().map(FieldError::to_string).collect();
                if !errors.is_empty() {
                    let cause = |it: &FieldError| json!({"reason": "FieldValueInvalid", "field": it.field, "message": it.problem});
                    let details = json!({"kind": "VerticalPodAutoscaler", "causes": errors.iter().map(cause).collect::<Value>()});
                    response["allowed"] = false.into();
                    response["status"] = json!({"code": 422, "reason": "Invalid", "message": joined(&errors, "; "), "details": details});
                }
            }
        }
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    }
}
