//! The API's errors: a code for programs, and a message that names the cause and the remedy.

use axum::{
    Json,
    extract::rejection::{JsonRejection, QueryRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use rescind_proto::ParseXidError;
use serde::{Deserialize, Serialize};

use crate::node::Failure;

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: Code,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Invalid,
    Unauthorized,
    Forbidden,
    NotFound,
    /// The transaction or the cluster is not in a state that allows it.
    Conflict,
    NoQuorum,
    /// The action was recorded and goes on, but has not ended yet.
    Pending,
}

impl Code {
    pub fn because(self, message: impl ToString) -> ApiError {
        ApiError { code: self, message: message.to_string() }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = match self.code {
            Code::Invalid => StatusCode::BAD_REQUEST,
            Code::Unauthorized => StatusCode::UNAUTHORIZED,
            Code::Forbidden => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Conflict => StatusCode::CONFLICT,
            Code::NoQuorum => StatusCode::SERVICE_UNAVAILABLE,
            Code::Pending => StatusCode::GATEWAY_TIMEOUT,
        };
        (status, Json(self)).into_response()
    }
}

impl From<JsonRejection> for ApiError {
    fn from(rejection: JsonRejection) -> Self {
        Code::Invalid.because(rejection.body_text())
    }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        Code::Invalid.because(rejection.body_text())
    }
}

impl From<ParseXidError> for ApiError {
    fn from(error: ParseXidError) -> Self {
        Code::Invalid.because(error)
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(reason) => Code::Conflict.because(reason),
            Failure::NotLeader => Code::NoQuorum.because(
                "this node reaches no leader. Until a majority of the nodes are up and reach each other, \
                 no transaction can write, commit or roll back",
            ),
            Failure::Unknown | Failure::Stopped => Code::NoQuorum.because(failure),
        }
    }
}
