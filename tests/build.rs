//! Has the `query!` macros read `.sqlx`, even where `DATABASE_URL` names some other database.

fn main() {
    println!("cargo::rerun-if-env-changed=SQLX_OFFLINE");
    println!("cargo::rustc-env=SQLX_OFFLINE={}", std::env::var("SQLX_OFFLINE").unwrap_or("true".into()));
}
