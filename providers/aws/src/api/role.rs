//! Credentials of the role in `RoleARN`.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, future};

use crate::config::Role;

/// Assumes a role. The SDK's own provider cannot send the headers that let a trust policy guard
/// against a confused deputy. The SDK caches and renews what this returns.
#[derive(Debug)]
pub(super) struct AssumedRole {
    pub sts: aws_sdk_sts::Client,
    pub role: Role,
}

impl AssumedRole {
    async fn assume(&self) -> Result<Credentials, CredentialsError> {
        let Role { arn, account, source_arn } = self.role.clone();
        let request = self.sts.assume_role().role_arn(&arn).role_session_name("cloud-controller");
        let request = request.customize().mutate_request(move |request| {
            request.headers_mut().insert("x-amz-source-account", account.clone());
            if let Some(source) = &source_arn {
                request.headers_mut().insert("x-amz-source-arn", source.clone());
            }
        });
        let failed = |why| CredentialsError::provider_error(format!("sts:AssumeRole {arn}: {why}"));
        let output = request.send().await.map_err(|error| failed(super::causes(&error)))?;
        let given = output.credentials.ok_or_else(|| failed("the answer is empty".into()))?;
        Ok(Credentials::new(
            given.access_key_id,
            given.secret_access_key,
            Some(given.session_token),
            SystemTime::try_from(given.expiration).ok(),
            "RoleARN",
        ))
    }
}

impl ProvideCredentials for AssumedRole {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(self.assume())
    }
}
