//! A context's tag: only the initiator and the coordinator hold the secret that makes it.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::{Context, Xid};

const TAG_BYTES: usize = 16;

impl Context {
    /// Sets the tag from the other fields.
    pub fn seal(&mut self, secret: &[u8]) {
        self.tag = self.mac(secret).finalize().into_bytes()[..TAG_BYTES].to_vec();
    }

    /// Whether the holder of this secret made it, and nobody has altered it since.
    pub fn is_sealed_by(&self, secret: &[u8]) -> bool {
        self.tag.len() == TAG_BYTES && self.mac(secret).verify_truncated_left(&self.tag).is_ok()
    }

    fn mac(&self, secret: &[u8]) -> Hmac<Sha256> {
        let mut mac = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes a key of any length");
        for xid in [self.xid, self.outer] {
            let Xid { lease, sequence, deadline_at_ms } = xid.unwrap_or_default();
            for number in [u64::from(xid.is_some()), lease, sequence, deadline_at_ms] {
                mac.update(&number.to_le_bytes());
            }
        }
        for number in [self.began_at_ms, self.born_at_ms, self.name.len() as u64] {
            mac.update(&number.to_le_bytes());
        }
        mac.update(self.name.as_bytes());
        mac.update(&self.trace_id);
        mac
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_altered_field_breaks_the_tag() {
        let mut context = Context { xid: Some(Xid::default()), name: "pay".into(), ..Context::default() };
        context.seal(b"secret");
        assert!(context.is_sealed_by(b"secret"));
        assert!(!context.is_sealed_by(b"other"));
        let changes: [fn(&mut Context); 7] = [
            |c| c.xid = Some(Xid { deadline_at_ms: 1, ..Xid::default() }),
            |c| c.name.push('x'),
            |c| c.began_at_ms += 1,
            |c| c.born_at_ms += 1,
            |c| c.outer = Some(Xid::default()),
            |c| c.trace_id.push(0),
            |c| c.tag.truncate(1),
        ];
        for change in changes {
            let mut altered = context.clone();
            change(&mut altered);
            assert!(!altered.is_sealed_by(b"secret"));
        }
    }
}
