//! `admission.k8s.io/v1` reviews.

use base64::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{FieldError, validation::Findings};
use crate::model::joined;

#[derive(Deserialize)]
pub struct Review<Object> {
    pub request: Request<Object>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request<Object> {
    pub uid: String,
    #[serde(default)]
    pub name: String,
    pub kind: RequestKind,
    pub operation: String,
    #[serde(default)]
    pub dry_run: bool,
    pub object: Option<Object>,
    pub old_object: Option<Object>,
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
pub enum PatchOperation {
    Add { path: String, value: Value },
    Remove { path: String },
}

pub enum Response {
    Allow,
    Patch(Vec<PatchOperation>),
    /// Holds the object's name and the result of validating it. The request is denied if there are errors.
    Validated(String, Findings),
}

impl Response {
    /// The review that answers the request with this `uid`.
    pub fn into_review(self, uid: &str) -> String {
        let fields = match self {
            Self::Allow => r#""allowed":true"#.into(),
            Self::Patch(patch) => {
                let mut fields = r#""allowed":true,"patchType":"JSONPatch","patch":""#.to_owned();
                let mut json = Vec::with_capacity(2048);
                let _ = serde_json::to_writer(&mut json, &patch);
                BASE64_STANDARD.encode_string(json, &mut fields);
                fields + "\""
            }
            Self::Validated(name, findings) => validation_fields(&name, &findings),
        };
        let head = r#""apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview""#;
        format!(r#"{{{head},"response":{{"uid":{},{fields}}}}}"#, Value::from(uid))
    }
}

fn validation_fields(name: &str, Findings { errors, warnings }: &Findings) -> String {
    let warnings: Value = warnings.iter().map(FieldError::to_string).collect();
    if errors.is_empty() {
        return format!(r#""allowed":true,"warnings":{warnings}"#);
    }
    let cause = |error: &FieldError| json!({"reason": "FieldValueInvalid", "field": error.field, "message": error.problem});
    let details = json!({"kind": "VerticalPodAutoscaler", "name": name, "causes": errors.iter().map(cause).collect::<Value>()});
    let status =
        json!({"code": 422, "reason": "Invalid", "message": joined(errors, "; "), "details": details});
    format!(r#""allowed":false,"warnings":{warnings},"status":{status}"#)
}
