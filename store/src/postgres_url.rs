//! Parses libpq's connection URLs. They can name several hosts, and sqlx reads only those that name
//! one.

use std::time::Duration;

use icelock_base::{Error, Result};
use percent_encoding::percent_decode_str;
use sqlx::postgres::PgConnectOptions;

use crate::http::url_encode;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const EXAMPLE: &str = "write it like \"postgres://icelock@db.example/icelock\" or \
     \"postgres://icelock@db1:5432,db2:5432/icelock\"";

/// A connection URL, split into one URL for each host.
#[derive(Debug, Clone, PartialEq)]
pub struct PostgresUrl {
    /// The URL without its parameters, for messages.
    pub shown: String,
    /// One URL for each host, which names that host alone.
    pub hosts: Vec<String>,
    /// This is set if a primary whose transactions are read-only by default is skipped, as a
    /// standby always is.
    pub needs_read_write: bool,
    /// The time limit for connecting to each host.
    pub connect_timeout: Duration,
}

impl PostgresUrl {
    /// Parses a URL. No error repeats the URL, because it may contain a password.
    pub fn parse(url: &str) -> Result<Self> {
        let rest = strip_scheme(url)?;
        refuse_password(rest)?;

        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = place.split_once('/').unwrap_or((place, ""));
        let (user, servers) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (mut names, mut ports): (Vec<String>, Vec<String>) =
            servers.split(',').map(name_and_port).unzip();

        let mut addresses = None;
        let mut needs_read_write = false;
        let mut connect_timeout = CONNECT_TIMEOUT;
        let mut other_parameters = Vec::new();
        for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
            let (key, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            let value = url_decode(value);
            match key {
                "host" => names = split_list(&value),
                "hostaddr" => addresses = Some(split_list(&value)),
                "port" => ports = split_list(&value),
                "target_session_attrs" => needs_read_write = is_read_write(&value)?,
                "connect_timeout" => connect_timeout = parse_timeout(&value)?,
                _ => other_parameters.push(parameter.to_owned()),
            }
        }
        let names = addresses.unwrap_or(names);
        let ports = port_for_each_host(ports, names.len())?;

        let user = url_decode(user);
        let mut hosts = Vec::new();
        for (name, port) in names.iter().zip(&ports) {
            let mut parameters = Vec::new();
            for (key, value) in [("user", &user), ("host", name), ("port", port)] {
                if !value.is_empty() {
                    parameters.push(format!("{key}={}", url_encode(value)));
                }
            }
            parameters.extend_from_slice(&other_parameters);
            hosts.push(single_host_url(database, &parameters)?);
        }

        let shown = url.split('?').next().unwrap_or_default().to_owned();
        Ok(Self {
            shown,
            hosts,
            needs_read_write,
            connect_timeout,
        })
    }
}

fn strip_scheme(url: &str) -> Result<&str> {
    let rest = url
        .strip_prefix("postgres://")
        .or(url.strip_prefix("postgresql://"));
    rest.ok_or_else(|| Error::invalid("this is not the URL of a PostgreSQL database").hint(EXAMPLE))
}

/// Fails if a URL, given without its scheme, has a password after the user or among its parameters.
fn refuse_password(url: &str) -> Result<()> {
    let has_password_after_user = url
        .rsplit_once('@')
        .is_some_and(|(user, _)| user.contains(':'));
    if has_password_after_user || url.contains("password=") {
        return Err(Error::invalid(
            "this URL has a password in it, and every version of icelock.toml is kept",
        )
        .hint("take it out, and give it by `password_file` or PGPASSWORD"));
    }
    Ok(())
}

/// Returns one port for each host. A single port applies to all of them.
fn port_for_each_host(ports: Vec<String>, host_count: usize) -> Result<Vec<String>> {
    if ports.len() == 1 {
        return Ok(vec![ports[0].clone(); host_count]);
    }
    if ports.len() != host_count {
        return Err(
            Error::invalid("this URL has different numbers of hosts and ports")
                .hint("give one port for all the hosts, or one for each"),
        );
    }
    Ok(ports)
}

/// Builds the URL for one host, and checks that sqlx can read it.
fn single_host_url(database: &str, parameters: &[String]) -> Result<String> {
    let url = format!("postgres:///{database}?{}", parameters.join("&"));
    if let Err(cause) = url.parse::<PgConnectOptions>() {
        return Err(Error::invalid(format!("this URL cannot be read: {cause}"))
            .hint(EXAMPLE)
            .caused_by(cause));
    }
    Ok(url)
}

/// Splits `name:port`, where either may be empty. An IPv6 address is written in brackets.
fn name_and_port(server: &str) -> (String, String) {
    let (name, port) = match server.rsplit_once(':') {
        Some((name, port)) if !server.ends_with(']') => (name, port),
        _ => (server, ""),
    };
    (url_decode(name.trim_matches(['[', ']'])), port.to_owned())
}

/// Reads the value of `target_session_attrs`.
fn is_read_write(attributes: &str) -> Result<bool> {
    match attributes {
        "read-write" => Ok(true),
        "primary" | "any" => Ok(false),
        _ => Err(Error::invalid(
            "icelock works only on the primary, and `target_session_attrs` asks for another",
        )
        .hint("write target_session_attrs=read-write, or leave it out")),
    }
}

/// Reads the value of `connect_timeout`. To libpq, 0 means no limit. A worker must not wait for
/// ever, so here it means the default.
fn parse_timeout(seconds: &str) -> Result<Duration> {
    match seconds.parse::<u16>() {
        Ok(0) => Ok(CONNECT_TIMEOUT),
        Ok(seconds) => Ok(Duration::from_secs(seconds.into())),
        Err(_) => Err(
            Error::invalid("`connect_timeout` is not a number of seconds")
                .hint("write it like connect_timeout=5"),
        ),
    }
}

fn split_list(value: &str) -> Vec<String> {
    value.split(',').map(str::to_owned).collect()
}

fn url_decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(url: &str) -> Vec<String> {
        let describe = |single: &String| {
            let options: PgConnectOptions = single.parse().unwrap();
            let host = options
                .get_socket()
                .map_or(options.get_host(), |folder| folder.to_str().unwrap());
            format!(
                "{} {host} {} {}",
                options.get_username(),
                options.get_port(),
                options.get_database().unwrap()
            )
        };
        PostgresUrl::parse(url)
            .unwrap()
            .hosts
            .iter()
            .map(describe)
            .collect()
    }

    #[test]
    fn hosts_stand_before_the_path_or_among_the_parameters() {
        assert_eq!(hosts("postgres://a+b%40c@one:1/lake"), ["a+b@c one 1 lake"]);
        assert_eq!(
            hosts(
                "postgresql://u@one:1,[::1]:2,%2Frun%2Fpg:3/lake?target_session_attrs=read-write"
            ),
            ["u one 1 lake", "u ::1 2 lake", "u /run/pg 3 lake"]
        );
        assert_eq!(
            hosts("postgres://u@/lake?host=one,two&port=7"),
            ["u one 7 lake", "u two 7 lake"]
        );
        assert_eq!(
            hosts("postgres:///lake?host=one,two&port=1,2&user=u"),
            ["u one 1 lake", "u two 2 lake"]
        );
    }

    #[test]
    fn each_host_gets_the_other_parameters() {
        let url =
            PostgresUrl::parse("postgres://u@one,two/lake?sslmode=verify-full&connect_timeout=3")
                .unwrap();
        assert_eq!(
            url.hosts
                .iter()
                .filter(|single| single.ends_with("&sslmode=verify-full"))
                .count(),
            2
        );
        assert_eq!(url.connect_timeout, Duration::from_secs(3));
    }

    #[test]
    fn what_cannot_work_is_refused() {
        for (url, problem) in [
            (
                "postgres://u@one,two/lake?target_session_attrs=standby",
                "only on the primary",
            ),
            (
                "postgres:///lake?host=a,b,c&port=1,2",
                "numbers of hosts and ports",
            ),
            ("postgres://u@one:1,two:x/lake", "cannot be read"),
            (
                "postgres://u@one/lake?connect_timeout=soon",
                "number of seconds",
            ),
            ("postgres://u:secret@one,two/lake", "has a password"),
        ] {
            assert!(
                PostgresUrl::parse(url)
                    .unwrap_err()
                    .message
                    .contains(problem),
                "{url}"
            );
        }
    }
}
