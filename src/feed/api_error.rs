use std::{iter, time::Duration};

use crate::model::{joined, root_cause, truncated};

/// Why a call to the API server failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ApiError {
    /// The server answered with the HTTP error status `code`.
    #[error("{message}")]
    Refused { code: u16, message: String },
    /// No complete reply arrived, because the connection failed or the call timed out.
    #[error("{0}")]
    Transport(String),
    #[error("the reply cannot be decoded: {0}")]
    Malformed(String),
}

impl ApiError {
    /// Whether the server answered with this HTTP status.
    pub fn is(&self, status: u16) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == status)
    }

    /// Whether the failure is likely to be temporary, so that a retry may succeed.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Transport(_) | Self::Refused { code: 429 | 500.., .. })
    }

    pub fn no_answer(deadline: Duration) -> Self {
        Self::Transport(format!("no answer within {}s", deadline.as_secs()))
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                let causes =
                    status.details.iter().flat_map(|details| &details.causes).map(|cause| &cause.message);
                let parts = iter::once(&status.message)
                    .chain(causes.filter(|cause| !status.message.contains(*cause)));
                let message = truncated(&joined(parts, " "), 500).to_owned();
                Self::Refused { code: status.code, message }
            }
            kube::Error::SerdeError(error) => error.into(),
            other => Self::Transport(root_cause(&other)),
        }
    }
}

impl From<kube::core::request::Error> for ApiError {
    fn from(error: kube::core::request::Error) -> Self {
        kube::Error::BuildRequest(error).into()
    }
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        Self::Malformed(truncated(&error.to_string(), 300).to_owned())
    }
}
