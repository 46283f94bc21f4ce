//! Draws the overview's charts as SVG paths, so that they need no script.

use std::fmt::Write;
use std::time::Duration;

use super::history::{MAX_AGE, Sample};
use crate::dashboard::ui::format;
use crate::time::{Uptime, millis};

const MINUTE: Duration = Duration::from_mins(1);
/// The size of the `viewBox` in `overview.html`.
const WIDTH: f64 = 600.0;
const HEIGHT: f64 = 100.0;

#[derive(Default)]
pub struct Chart {
    pub name: &'static str,
    pub latest: String,
    pub latest_unit: &'static str,
    pub peak: String,
    pub peak_unit: &'static str,
    /// The length of the time axis.
    pub minutes: u64,
    pub line: String,
    pub area: String,
}

struct Point {
    at: Uptime,
    value: i64,
}

/// Draws accepted events, deliveries and the backlog. Each ends at `latest`, so that it agrees with the rest of
/// the page.
pub fn draw_all(mut samples: Vec<Sample>, latest: Sample) -> [Chart; 3] {
    samples.retain(|sample| sample.at < latest.at);
    samples.push(latest);
    // The axis grows a minute at a time, so that the charts of a relay that just started are not mostly empty.
    let age = latest.at.since(samples[0].at);
    let axis = Duration::from_mins(age.as_secs() / 60 + 1).min(MAX_AGE);
    let rate = |name, total| Chart {
        latest_unit: "in the last minute",
        peak_unit: "/min",
        ..draw(name, &counts_in_a_minute(&samples, total), axis)
    };
    let backlog: Vec<_> = samples
        .iter()
        .map(|sample| Point {
            at: sample.at,
            value: sample.pending,
        })
        .collect();
    [
        rate("Accepted", |sample| sample.accepted),
        rate("Deliveries", |sample| sample.delivered),
        Chart {
            latest_unit: "pending",
            ..draw("Backlog", &backlog, axis)
        },
    ]
}

/// For each sample, how much the total rose in the minute before it. A short burst is not extrapolated, so no
/// point is higher than the number of events that there have been.
fn counts_in_a_minute(samples: &[Sample], total: fn(&Sample) -> i64) -> Vec<Point> {
    let point = |end: &Sample| {
        let in_minute = samples.partition_point(|sample| end.at.since(sample.at) > MINUTE);
        let first = &samples[in_minute];
        // The minute starts between two samples, and gets its share of the rise between them.
        let share = samples[..in_minute].last().map_or(0, |before| {
            let covered = millis(MINUTE - end.at.since(first.at));
            (total(first) - total(before)) * covered / millis(first.at.since(before.at)).max(1)
        });
        Point {
            at: end.at,
            value: (total(end) - total(first) + share).max(0),
        }
    };
    samples.iter().map(point).collect()
}

fn draw(name: &'static str, points: &[Point], axis: Duration) -> Chart {
    let end = points.last().map(|last| last.at).unwrap_or_default();
    let peak = points
        .iter()
        .map(|point| point.value)
        .max()
        .unwrap_or_default();
    let x = |at| (WIDTH * (1.0 - end.since(at).div_duration_f64(axis))).max(0.0);
    let mut line = String::new();
    for &Point { at, value } in points {
        let y = HEIGHT * (1.0 - 0.95 * value as f64 / peak.max(1) as f64);
        let _ = write!(
            line,
            "{}{:.1} {y:.1}",
            if line.is_empty() { 'M' } else { 'L' },
            x(at)
        );
    }
    let area = points
        .first()
        .map(|first| format!("{line}V{HEIGHT}H{:.1}Z", x(first.at)))
        .unwrap_or_default();
    Chart {
        name,
        latest: format::number(points.last().map_or(0, |point| point.value)),
        peak: format::number(peak),
        minutes: axis.as_secs() / 60,
        line,
        area,
        ..Chart::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dashboard::overview::history::{History, SAMPLE_INTERVAL};

    fn sample(number: i64, accepted: i64) -> Sample {
        Sample {
            at: Uptime::from_millis(number * millis(SAMPLE_INTERVAL)),
            accepted,
            delivered: accepted / 2,
            pending: 7,
        }
    }

    #[test]
    fn a_day_of_samples_is_kept_as_fifteen_minutes_of_rates() {
        let history = History::default();
        for n in 0..17_280 {
            history.add(sample(n, n * 10));
        }
        assert_eq!(history.samples().len(), 181);
        let charts = draw_all(history.samples(), sample(17_280, 172_800));
        assert_eq!(
            charts
                .each_ref()
                .map(|chart| (&*chart.latest, chart.minutes)),
            [("120", 15), ("60", 15), ("7", 15)]
        );
    }

    #[test]
    fn the_peak_of_a_burst_is_its_size() {
        for (last, latest) in [(2, "412"), (30, "0")] {
            let samples = (0..last).map(|n| sample(n, 412 * n.min(1)));
            let [accepted, ..] = draw_all(samples.collect(), sample(last, 412));
            assert_eq!((&*accepted.peak, &*accepted.latest), ("412", latest));
        }
    }
}
