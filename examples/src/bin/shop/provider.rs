//! Stands in for a payment provider's API. Like a real one, it knows a payment by its idempotency key.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use anyhow::{Result, bail, ensure};
use rescind_examples::Refusal;

const CARD_LIMIT: i64 = 500;

#[derive(Clone, Default)]
pub struct Provider(Arc<Mutex<HashMap<String, Payment>>>);

#[derive(Clone, Copy)]
enum Payment {
    Held(i64),
    Captured(i64),
    /// Remembered, so that an authorization that arrives late is refused.
    Voided,
}

impl Provider {
    /// Holds the amount, and returns an approval code.
    pub async fn authorize(&self, key: String, amount: i64) -> Result<String> {
        ensure!(amount <= CARD_LIMIT, Refusal::Declined);
        let code = format!("approved-{key:.6}");
        match self.payments().entry(key).or_insert(Payment::Held(amount)) {
            Payment::Voided => bail!("that payment was voided"),
            _ => Ok(code),
        }
    }

    pub async fn capture(&self, key: String) -> Result<()> {
        match self.payments().get_mut(&key) {
            Some(payment @ &mut Payment::Held(amount)) => *payment = Payment::Captured(amount),
            Some(Payment::Captured(_)) => {}
            _ => bail!("nothing is held for that payment"),
        }
        Ok(())
    }

    pub async fn void(&self, key: String) -> Result<()> {
        let mut payments = self.payments();
        ensure!(!matches!(payments.get(&key), Some(Payment::Captured(_))), "that payment was captured");
        payments.insert(key, Payment::Voided);
        Ok(())
    }

    /// What is held, and what is captured.
    pub fn totals(&self) -> [i64; 2] {
        self.payments().values().fold([0, 0], |[held, captured], payment| match payment {
            Payment::Held(amount) => [held + amount, captured],
            Payment::Captured(amount) => [held, captured + amount],
            Payment::Voided => [held, captured],
        })
    }

    fn payments(&self) -> std::sync::MutexGuard<'_, HashMap<String, Payment>> {
        self.0.lock().expect("no holder panics")
    }
}
