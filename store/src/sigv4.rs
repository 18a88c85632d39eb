//! AWS Signature Version 4, which S3 and some catalogs require on requests.

use std::time::SystemTime;

use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use icelock_base::{Context, Digest, Result};

use crate::Secret;
use crate::http::HttpRequest;

/// The AWS credentials that sign a request.
#[derive(Clone)]
pub struct Credentials {
    pub access_key: String,
    pub secret_key: String,
    pub session_token: Option<String>,
}

/// The locations of the site's own AWS credentials.
#[derive(Debug, Clone, PartialEq)]
pub struct KeyFiles {
    pub access_key: Secret,
    pub secret_key: Secret,
    pub session_token: Secret,
}

impl KeyFiles {
    pub fn read(&self) -> Result<Credentials> {
        // A token from the environment belongs to the keys from there, so it is not used with keys
        // from files.
        let has_token = self.session_token.file.is_some() || self.access_key.file.is_none();
        Ok(Credentials {
            access_key: self.access_key.require()?,
            secret_key: self.secret_key.require()?,
            session_token: if has_token {
                self.session_token.find()?
            } else {
                None
            },
        })
    }
}

impl Credentials {
    /// Adds the signature's headers to a request. The signature covers the body, so the server also
    /// detects damage in transit.
    pub fn sign(
        &self,
        request: &mut HttpRequest,
        body: &[u8],
        region: &str,
        service: &str,
    ) -> Result<()> {
        let context = "cannot sign a request";
        let Self {
            access_key,
            secret_key,
            session_token,
        } = self.clone();
        let identity = aws_credential_types::Credentials::new(
            access_key,
            secret_key,
            session_token,
            None,
            "icelock",
        )
        .into();

        let mut settings = SigningSettings::default();
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        if service == "s3" {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        }

        let builder = SigningParams::builder()
            .identity(&identity)
            .region(region)
            .name(service)
            .time(SystemTime::now());
        let parameters = builder.settings(settings).build().or_fault(context)?.into();

        let headers = request
            .headers
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()));
        let body = SignableBody::Precomputed(Digest::of(body).hex());
        let signable =
            SignableRequest::new(request.method, &request.url, headers, body).or_fault(context)?;
        let (instructions, _) = sign(signable, &parameters).or_fault(context)?.into_parts();

        for (name, value) in instructions.headers() {
            request.set_header(name, value);
        }
        Ok(())
    }
}
