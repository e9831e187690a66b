//! What processes cost, as Linux's `/proc` tells it.

use std::fs;

use anyhow::{Context, Result};

const TICKS_PER_SECOND: f64 = 100.0;

/// User and system time so far, summed.
pub fn cpu_seconds(pids: &[u32]) -> Result<f64> {
    let mut ticks = 0.0;
    for pid in pids {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
        for field in stat.rsplit_once(')').context("a process's name")?.1.split_whitespace().skip(11).take(2)
        {
            ticks += field.parse::<f64>()?;
        }
    }
    Ok(ticks / TICKS_PER_SECOND)
}

pub fn reset_peak_memory(pids: &[u32]) -> Result<()> {
    Ok(pids.iter().try_for_each(|pid| fs::write(format!("/proc/{pid}/clear_refs"), "5"))?)
}

/// Each one's most resident memory since the reset, summed.
pub fn peak_megabytes(pids: &[u32]) -> Result<f64> {
    let mut kilobytes = 0.0;
    for pid in pids {
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let peak = status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next());
        kilobytes += peak.with_context(|| format!("process {pid} has ended"))?.parse::<f64>()?;
    }
    Ok(kilobytes / 1024.0)
}
