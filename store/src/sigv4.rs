//! AWS's signatures on requests, which S3 and some catalogs ask for.

use std::time::SystemTime;

use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode,
    sign,
};
use aws_sigv4::sign::v4::SigningParams;
use icelock_trust::{Context, Digest, Result};

use crate::Secret;
use crate::http::Outgoing;

#[derive(Clone)]
pub struct Credentials {
    pub access_key: String,
    pub secret_key: String,
    pub session_token: Option<String>,
}

/// Where the site's own credentials are.
#[derive(Debug, Clone, PartialEq)]
pub struct KeyFiles {
    pub access_key: Secret,
    pub secret_key: Secret,
    pub session_token: Secret,
}

impl KeyFiles {
    pub fn read(&self) -> Result<Credentials> {
        // A token from the environment belongs to the keys from there.
        let has_token = self.session_token.file.is_some() || self.access_key.file.is_none();
        Ok(Credentials {
            access_key: self.access_key.require()?,
            secret_key: self.secret_key.require()?,
            session_token: if has_token { self.session_token.find()? } else { None },
        })
    }
}

impl Credentials {
    /// The signature covers the body, so the server also finds damage on the way.
    pub fn sign(&self, outgoing: &mut Outgoing, body: &[u8], region: &str, service: &str) -> Result<()> {
        let failed = "cannot sign a request";
        let Self { access_key, secret_key, session_token } = self.clone();
        let identity =
            aws_credential_types::Credentials::new(access_key, secret_key, session_token, None, "icelock").into();
        let mut settings = SigningSettings::default();
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        if service == "s3" {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        }
        let parameters =
            SigningParams::builder().identity(&identity).region(region).name(service).time(SystemTime::now());
        let parameters = parameters.settings(settings).build().or_fault(failed)?.into();
        let headers = outgoing.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let body = SignableBody::Precomputed(Digest::of(body).hex());
        let signable = SignableRequest::new(outgoing.method, &outgoing.url, headers, body).or_fault(failed)?;
        let (signed, _) = sign(signable, &parameters).or_fault(failed)?.into_parts();
        signed.headers().for_each(|(name, value)| outgoing.set(name, value));
        Ok(())
    }
}
