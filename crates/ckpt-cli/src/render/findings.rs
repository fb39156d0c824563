//! What a check found, in words.

use std::collections::HashMap;

use ckpt::{
    Checked, Finding, FindingKind, LoadVerdict, Loads, Pickles, Report, Resumes, Safety, Severity,
};

use super::units::{counted, listed};

/// A run that has diverged has NaN in a thousand tensors.
const MAX_OF_A_KIND: usize = 10;

pub fn label(severity: Severity) -> &'static str {
    match severity {
        Severity::Error => "error",
        Severity::Warning => "warning",
        _ => "note",
    }
}

/// `not sound, 2 errors, 1 warning`.
pub fn verdict(checked: &Checked, quick: bool) -> String {
    let total = |severity, noun| {
        let found = checked.findings.iter().filter(|finding| finding.severity == severity);
        Some(found.count()).filter(|count| *count > 0).map(|count| counted(count, noun))
    };
    let is_undecided = checked.findings.iter().any(|finding| finding.severity == Severity::Error)
        && (checked.findings.iter())
            .all(|it| it.severity < Severity::Error || it.kind == FindingKind::Unchecked);
    let verdict = match (checked.sound, quick) {
        (true, true) => "sound, by its headers",
        (true, false) => "sound",
        (false, _) if is_undecided => "could not be checked",
        (false, _) => "not sound",
    };
    listed([
        Some(verdict.to_owned()),
        total(Severity::Error, "error"),
        total(Severity::Warning, "warning"),
    ])
}

/// Keeps the first few findings of each kind, and says how many it dropped.
pub fn abridge(findings: &mut Vec<&Finding>) -> usize {
    let all = findings.len();
    let mut kept = Vec::new();
    findings.retain(|finding| {
        let kind = (finding.kind, finding.severity);
        let has_room = kept.iter().filter(|other| **other == kind).count() < MAX_OF_A_KIND;
        kept.extend(has_room.then_some(kind));
        has_room
    });
    all - findings.len()
}

/// The warnings and notes that several steps of a run have, which are said once.
pub struct Repeats(HashMap<String, Repeat>);

#[derive(Default)]
struct Repeat {
    steps: usize,
    was_said: bool,
}

impl Repeats {
    pub fn of(report: &Report, lists_all: bool) -> Self {
        let mut counts = HashMap::<String, Repeat>::new();
        if lists_all {
            return Self(counts);
        }
        for checked in &report.checkpoints {
            for finding in checked.findings.iter().filter(|it| it.severity < Severity::Error) {
                counts.entry(within(&finding.message, checked).to_owned()).or_default().steps += 1;
            }
        }
        Self(counts)
    }

    pub fn was_said(&self, checked: &Checked, finding: &Finding) -> bool {
        let repeat = self.0.get(within(&finding.message, checked));
        finding.severity < Severity::Error && repeat.is_some_and(|repeat| repeat.was_said)
    }

    /// The finding's line, with how many later steps have it too.
    pub fn say(&mut self, checked: &Checked, finding: &Finding) -> String {
        let message = within(&finding.message, checked);
        match self.0.get_mut(message) {
            Some(repeat) if repeat.steps > 1 && finding.severity < Severity::Error => {
                repeat.was_said = true;
                format!("{message} (and so in {})", counted(repeat.steps - 1, "more step"))
            }
            _ => message.to_owned(),
        }
    }
}

/// `yes, in Trainer, from step 500`. A reason that is among the findings is not said again.
pub fn of_resumes(checked: &Checked, resumes: &Resumes) -> String {
    let is_listed =
        |reason: &&String| checked.findings.iter().any(|it| it.message.ends_with(*reason));
    match (resumes.possible, resumes.reason.as_ref().filter(|reason| !is_listed(reason))) {
        (true, _) => listed([
            Some("yes".to_owned()),
            resumes.trainer.as_ref().map(|trainer| format!("in {trainer}")),
            resumes.step.map(|step| format!("from step {step}")),
            resumes.condition.as_ref().map(|condition| format!("if {condition}")),
        ]),
        (false, Some(reason)) => format!("no: {reason}"),
        (false, None) => "no".to_owned(),
    }
}

/// Whether it loads, and what was not checked, as labelled lines.
pub fn of_loads(loads: &Loads) -> Vec<(&'static str, String)> {
    let verdict = match loads.verdict {
        LoadVerdict::Yes => "yes",
        LoadVerdict::No => "no",
        LoadVerdict::Doubtful => "in doubt",
        _ => "as far as is known",
    };
    let model = loads.model.as_ref().map(|model| format!(" as {model}")).unwrap_or_default();
    let checked = match &loads.checked[..] {
        [] => String::new(),
        all => format!("; checked: {}", all.join(", ")),
    };
    let first = ("loads", format!("{verdict}, in {}{model}{checked}", loads.by));
    [first]
        .into_iter()
        .chain(loads.unchecked.iter().map(|what| ("skipped", what.clone())))
        .collect()
}

/// What the pickles would do, as labelled lines.
pub fn of_pickles(checked: &Checked, pickles: &Pickles) -> Vec<(&'static str, String)> {
    let verdict = match pickles.verdict {
        Safety::Inert => "only build data",
        Safety::Unsafe => "can run code",
        _ => "not shown to be safe",
    };
    let globals = counted(pickles.globals.len(), "global");
    let answer = match (&pickles.refusal, pickles.weights_only) {
        (Some(reason), _) => Some(format!("fails: {}", within(reason, checked))),
        (None, accepts) => accepts.map(|_| "works".to_owned()),
    };
    let mut lines = vec![("pickles", format!("{verdict}, with {globals}"))];
    lines.extend(answer.map(|answer| ("torch", format!("weights_only=True {answer}"))));
    lines
}

/// `message` without the checkpoint's own path at its start, which the heading has.
pub fn within<'a>(message: &'a str, checked: &Checked) -> &'a str {
    let rest = message.strip_prefix(checked.path.trim_end_matches('/'));
    let rest =
        rest.and_then(|rest| ["/: ", ": ", "/"].iter().find_map(|joint| rest.strip_prefix(joint)));
    rest.unwrap_or(message)
}
