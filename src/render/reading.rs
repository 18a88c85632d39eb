//! Renders a query's result, and client credentials.

use icelock_base::text::{counted, printable, time};
use icelock_exporter::Sheet;
use icelock_review::reading::clients::ClientView;

use super::{align, facts, text_table};

/// Renders rows under the names of their columns, and then their number and their label.
pub fn answer(sheet: &Sheet, banner: &str) -> String {
    let rows = sheet.rows.iter().map(|row| {
        row.iter()
            .map(|value| value.as_deref().unwrap_or("NULL").to_owned())
            .collect()
    });
    let table = align("", std::iter::once(sheet.columns.clone()).chain(rows));
    format!(
        "{table}({}, {})\n",
        counted(sheet.rows.len(), "row"),
        printable(banner)
    )
}

pub fn client(client: &ClientView) -> String {
    facts([
        ("Client id", Some(client.client_id.clone())),
        ("Secret", client.client_secret.clone()),
        ("Name", Some(client.name.clone())),
        ("Reads as", Some(client.person.clone())),
        ("State", Some(client.state.to_string())),
        ("Until", Some(time(client.until))),
    ])
}

pub fn clients(clients: &[ClientView]) -> String {
    let row = |client: &ClientView| {
        [
            client.client_id.clone(),
            client.name.clone(),
            client.person.clone(),
            client.state.to_string(),
            time(client.issued_at),
            time(client.until),
        ]
    };
    text_table(
        ["CLIENT", "NAME", "READS AS", "STATE", "MADE", "UNTIL"],
        clients.iter().map(row),
    )
}
