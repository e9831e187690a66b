//! A session's rights on a table, from SHOW GRANTS, which unlike the catalog includes its active roles.

use crate::sql::{Flavor, Source, span};

/// The rights, in upper case, that these grants give on the table.
pub(super) fn rights(grants: &[String], database: &str, table: &str) -> Vec<String> {
    let mut rights = Vec::new();
    for source in grants.iter().filter_map(|grant| Source::read(Flavor::MySql, grant).ok()) {
        let on = source.find(source.whole(), &["on"]);
        let name = |at| source.path(at).0.first().cloned().unwrap_or_default();
        let applies = match (source.is(on + 1, "*"), source.is(on + 3, "*")) {
            (true, _) => true,
            (_, true) => is_like(name(on + 1).as_bytes(), database.as_bytes()),
            _ => name(on + 1) == database && name(on + 3) == table,
        };
        for right in source.split(span(1, on), ",").into_iter().filter(|_| applies) {
            // A role that may update some columns may also set those back.
            let name = if source.is(right.start, "update") {
                "UPDATE".into()
            } else {
                source.text(right).to_uppercase()
            };
            match (source.is(0, "grant"), name.starts_with("ALL PRIV")) {
                (true, true) => {
                    rights.extend(["SELECT", "INSERT", "UPDATE", "DELETE", "TRIGGER"].map(String::from))
                }
                (true, false) => rights.push(name),
                (false, _) => rights.retain(|held| *held != name),
            }
        }
    }
    rights
}

fn is_like(pattern: &[u8], name: &[u8]) -> bool {
    match (pattern, name) {
        ([b'%', rest @ ..], _) => (0..=name.len()).any(|skipped| is_like(rest, &name[skipped..])),
        ([b'\\', wanted, rest @ ..], [first, others @ ..]) => wanted == first && is_like(rest, others),
        ([wanted, rest @ ..], [first, others @ ..]) => {
            (wanted == first || *wanted == b'_') && is_like(rest, others)
        }
        _ => pattern.is_empty() && name.is_empty(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn grants_on_the_server_the_database_and_the_table_add_up() {
        let grants = [
            "GRANT SELECT, DELETE ON *.* TO `app`@`%`",
            "GRANT INSERT ON `shop\\_%`.* TO `app`@`%`",
            "GRANT ALL PRIVILEGES ON `other`.* TO `app`@`%`",
            "GRANT UPDATE (`qty`) ON `shop_eu`.`stock` TO `app`@`%`",
            "GRANT `role`@`%` TO `app`@`%`",
            "REVOKE DELETE ON `shop_eu`.* FROM `app`@`%`",
        ];
        assert_eq!(
            super::rights(&grants.map(String::from), "shop_eu", "stock"),
            ["SELECT", "INSERT", "UPDATE"]
        );
    }
}
