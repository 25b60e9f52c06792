//! Turns the names in a request into files, choosing a quantisation and a draft block where it leaves them open.

use super::listing::{Listing, find};
use super::{Name, Remote};
use crate::estimate::Estimate;
use crate::fit::{ExpertPlacement, Fitter, USEFUL_CONTEXT};
use crate::options::Request;
use crate::{Error, Result, output, pack, space};
use rayon::prelude::*;
use serde::Serialize;
use std::path::Path;
use strata_command::units::{grouped, size};
use strata_command::{Table, console};

/// Where the draft block is for repositories that have this in their name, and none of their own.
const PUBLISHED_DRAFTS: [(&str, &str); 1] = [("qwen3.8-flash-next", "unsloth/Qwen3.8-Flash-Next-GGUF")];
/// The best first. A shared one leaves out the embeddings and the head, which are never used.
const DRAFT_TAGS: [&str; 2] = ["shared-Q8_0", "Q8_0"];
/// Twice the size of Q8_0, for no gain that anyone can see.
const UNQUANTISED: [&str; 3] = ["BF16", "F16", "F32"];
/// A file is not chosen if it makes the prefill chunk shrink by more than this factor.
const MILD_SHRINKING: u32 = 4;

fn name_in(path: &Path) -> Option<Name> {
    Name::parse(path, Path::new("."))
}

fn remotes(listing: &Listing, name: &Name, drafts: bool) -> Result<Vec<Remote>> {
    let remotes = listing.remotes(drafts);
    if remotes.is_empty() {
        let kind = if drafts { "draft block, whose name would start with mtp-" } else { "GGUF model" };
        return Err(Error::file(name.to_string(), format!("the repository has no {kind}; name one that has")));
    }
    Ok(remotes)
}

fn best_draft(drafts: &[Remote]) -> Option<Remote> {
    let of_kind = |tag: &&str| {
        let ending = format!("-{tag}.gguf");
        drafts.iter().find(|draft| draft.shards[0].path.ends_with(&ending))
    };
    DRAFT_TAGS.iter().find_map(of_kind).or(drafts.first()).cloned()
}

/// The same request with files for its names. They are headers files for what is yet to be fetched.
pub fn resolve(request: Request) -> Result<Request> {
    let request = with_named_draft(request)?;
    let Some(name) = name_in(&request.model) else { return Ok(request) };
    let Some(tag) = &name.tag else { return Survey::new(&request, &name)?.into_choice() };
    let listing = Listing::of(&name)?;
    let request = with_model(&request, find(&remotes(&listing, &name, false)?, &name, tag)?)?;
    match published_draft(&request, &listing) {
        Some(draft) => Ok(with_draft_if_it_fits(request, Some(&draft))?.0),
        None => Ok(request),
    }
}

/// For `stratac headers`, which takes a draft block as well as a model, and knows no machine to choose for.
pub fn resolve_for_headers(path: &Path) -> Result<std::path::PathBuf> {
    let Some(name) = name_in(path) else { return Ok(path.into()) };
    let listing = Listing::of(&name)?;
    let models = remotes(&listing, &name, false)?;
    let tag = name.tag.as_deref().or_else(|| (models.len() == 1).then_some(&models[0].tag)).unwrap_or_default();
    find(&models, &name, tag).or_else(|error| find(&listing.remotes(true), &name, tag).map_err(|_| error))?.local_path()
}

/// With its image encoder, unless it fits only without.
fn with_model(request: &Request, remote: Remote) -> Result<Request> {
    let mut request = Request { model: remote.local_path()?, remote: Some(remote), ..request.clone() };
    request.find_encoder();
    if request.found_encoder.is_some() && !try_fit(&request)?.fits {
        let mut text_only = request.clone();
        text_only.settings.vision = Some("none".into());
        return Ok(if try_fit(&text_only)?.fits { text_only } else { request });
    }
    Ok(request)
}

fn with_draft(mut request: Request, remote: Remote) -> Result<Request> {
    request.settings.draft = Some(remote.local_path()?);
    Ok(Request { remote_draft: Some(remote), ..request })
}

fn with_named_draft(request: Request) -> Result<Request> {
    let Some(name) = request.settings.draft.as_deref().and_then(name_in) else { return Ok(request) };
    let drafts = remotes(&Listing::of(&name)?, &name, true)?;
    let remote = match &name.tag {
        Some(tag) => find(&drafts, &name, tag)?,
        None => best_draft(&drafts).expect("there is one"),
    };
    with_draft(request, remote)
}

/// The draft block that goes with the repository's models, unless the request has its own say.
fn published_draft(request: &Request, listing: &Listing) -> Option<Remote> {
    if request.settings.draft.is_some() {
        return None;
    }
    let found = || {
        let mut draft = best_draft(&listing.remotes(true));
        let own = listing.repository.name.to_lowercase();
        if let Some((_, other)) = PUBLISHED_DRAFTS.iter().find(|(model, _)| draft.is_none() && own.contains(model)) {
            draft = best_draft(&Listing::of(&Name { repository: (*other).into(), tag: None })?.remotes(true));
        }
        draft.map(|draft| draft.local_path().map(|_| draft)).transpose()
    };
    found().unwrap_or_else(|error| {
        console::log(&format!("warning: going on without a draft block: {error}"));
        None
    })
}

#[derive(Clone, Copy, Default)]
struct Outcome {
    fits: bool,
    max_context: u32,
    /// It has a useful context, reads prompts at a fair speed, and leaves no experts on the disk or layers on the CPU.
    is_roomy: bool,
    has_draft: bool,
    estimate: Option<Estimate>,
}

fn try_fit(request: &Request) -> Result<Outcome> {
    let model = request.open_model()?;
    let fit = Fitter::new(&model, request)?.fit()?;
    let useful = request.settings.ctx.is_some() || fit.max_context >= model.longest_context().min(USEFUL_CONTEXT);
    let on_disk = ExpertPlacement::of(&fit.trial.layout.plan).is_some_and(|experts| experts.disk_bytes > 0);
    let is_slow = on_disk || fit.trial.cpu_layers > 0 && request.settings.cpu_layers.is_none();
    let is_roomy = fit.fits && useful && !is_slow && MILD_SHRINKING * fit.trial.choice.chunk >= fit.preferred.chunk;
    let estimate = fit.fits.then(|| fit.estimate.rounded());
    Ok(Outcome { fits: fit.fits, max_context: fit.max_context, is_roomy, has_draft: model.has_draft(), estimate })
}

fn with_draft_if_it_fits(request: Request, draft: Option<&Remote>) -> Result<(Request, Outcome)> {
    let without = try_fit(&request)?;
    if let Some(draft) = draft.filter(|_| without.is_roomy && !without.has_draft) {
        let drafting = with_draft(request.clone(), draft.clone())?;
        // One that is for another model of the repository is an error here, and is left out too.
        if let Ok(with @ Outcome { is_roomy: true, .. }) = try_fit(&drafting) {
            return Ok((drafting, with));
        }
    }
    Ok((request, without))
}

#[derive(Default, Serialize)]
struct Row {
    name: String,
    /// Of what is not in the cache yet, with the draft block and the image encoder.
    download_bytes: u64,
    /// The download, and the packs that are not there yet.
    disk_bytes: u64,
    fits: bool,
    max_ctx: u32,
    draft: bool,
    /// Null unless it fits.
    estimate: Option<Estimate>,
    /// What keeps it from being chosen, if it is not just its size.
    problem: Option<String>,
    #[serde(skip)]
    is_roomy: bool,
    #[serde(skip)]
    is_here: bool,
    #[serde(skip)]
    request: Option<Request>,
}

impl Row {
    fn new(request: &Request, remote: Remote, draft: Option<&Remote>) -> Result<Self> {
        let (name, download_bytes) = (remote.name(), remote.bytes_to_fetch());
        let is_here = download_bytes == 0 || remote.headers_of_pack()?.exists();
        let (request, outcome) = match with_model(request, remote).and_then(|own| with_draft_if_it_fits(own, draft)) {
            Ok(tried) => tried,
            Err(error @ Error::File { .. }) => {
                let (problem, disk_bytes) = (Some(error.to_string()), download_bytes);
                return Ok(Self { name, download_bytes, disk_bytes, problem, is_here, ..Self::default() });
            }
            Err(error) => return Err(error),
        };
        let model = request.open_model()?;
        let download_bytes = space::downloads(&request, &model).iter().map(|remote| remote.bytes_to_fetch()).sum();
        let problem = match space::check(&request, &model) {
            _ if !outcome.fits => None,
            Err(lack) => Some(lack.to_string()),
            Ok(()) => (!outcome.is_roomy).then(|| {
                "it only just fits, with experts on the disk, layers on the CPU, little context or small chunks".into()
            }),
        };
        Ok(Self {
            name,
            download_bytes,
            disk_bytes: download_bytes + pack::bytes_to_write(&model, request.pack_folder())?,
            fits: outcome.fits,
            max_ctx: outcome.max_context,
            draft: outcome.has_draft,
            estimate: outcome.estimate,
            // The pack of one that is here may be in another folder, and no other would take less.
            is_roomy: outcome.is_roomy && (is_here || problem.is_none()),
            problem,
            is_here,
            request: Some(request),
        })
    }

    fn tag(&self) -> &str {
        self.name.split_once(':').map_or("", |(_, tag)| tag)
    }
}

/// How each model of a repository would do on one machine.
#[derive(Serialize)]
pub struct Survey {
    repository: String,
    commit: String,
    chosen: Option<String>,
    /// The smallest first.
    files: Vec<Row>,
}

impl Survey {
    /// `None` unless the request names a repository and no quantisation.
    pub fn of(request: &Request) -> Result<Option<Self>> {
        let name = name_in(&request.model).filter(|name| name.tag.is_none());
        name.map(|name| Self::new(&with_named_draft(request.clone())?, &name)).transpose()
    }

    fn new(request: &Request, name: &Name) -> Result<Self> {
        let listing = Listing::of(name)?;
        let (models, draft) = (remotes(&listing, name, false)?, published_draft(request, &listing));
        let bar = output::progress_bar("Reading headers", "{pos}/{len}");
        bar.set_length(models.len() as u64);
        let rows = models.into_par_iter().map(|remote| Row::new(request, remote, draft.as_ref()));
        let files = rows.inspect(|_| bar.inc(1)).collect::<Result<Vec<_>>>()?;
        let is_quantised = |row: &Row| !UNQUANTISED.iter().any(|tag| row.tag().eq_ignore_ascii_case(tag));
        // Of equals, `max_by_key` takes the last, which is the largest.
        let roomy = files.iter().filter(|row| row.is_roomy).max_by_key(|row| (row.is_here, is_quantised(row)));
        let chosen = roomy.or(files.iter().find(|row| row.fits)).map(|row| row.name.clone());
        Ok(Self { repository: name.repository.clone(), commit: listing.commit, chosen, files })
    }

    fn into_choice(self) -> Result<Request> {
        self.verdict().map_err(|error| match error {
            Error::Unfit(cause) => Error::Unfit(format!("{cause}\n{}", self.text())),
            other => other,
        })?;
        for row in self.files.iter().filter(|row| row.request.is_none()) {
            console::log(&format!(
                "warning: {} is left out: {}",
                row.tag(),
                row.problem.as_deref().unwrap_or_default()
            ));
        }
        let chosen = self.files.into_iter().find(|row| Some(&row.name) == self.chosen.as_ref());
        let request = chosen.and_then(|row| row.request).expect("what fits has been opened");
        console::log(&format!(
            "Chose {}; `stratac fit {}` shows the others",
            self.chosen.unwrap_or_default(),
            self.repository
        ));
        Ok(request)
    }

    pub fn verdict(&self) -> Result<()> {
        match (&self.chosen, self.files.iter().find(|row| row.request.is_some())) {
            (Some(_), _) => Ok(()),
            (None, Some(smallest)) => Err(Error::Unfit(format!(
                "no file of {} fits; `stratac fit {}` says what the smallest lacks",
                self.repository, smallest.name
            ))),
            (None, None) => Err(Error::file(&self.repository, self.files[0].problem.clone().unwrap_or_default())),
        }
    }

    pub fn text(&self) -> String {
        let heading = ["", "file", "download", "disk needed", "fits", "largest context", "decode", "prefill"];
        let mut table = Table::new("llrrlrrr", heading);
        let mut notes = String::new();
        for row in &self.files {
            let fits = match (row.fits, row.draft) {
                _ if row.request.is_none() => "unreadable",
                (true, true) => "yes, with a draft",
                (true, false) => "yes",
                (false, _) => "no",
            };
            let mark = if Some(&row.name) == self.chosen.as_ref() { "*" } else { "" };
            let context = if row.max_ctx == 0 { "-".into() } else { grouped(row.max_ctx) };
            let [decode, prefill] = row.estimate.map_or(["-".into(), "-".into()], Estimate::for_people);
            table.row([
                mark.into(),
                row.tag().into(),
                size(row.download_bytes),
                size(row.disk_bytes),
                fits.into(),
                context,
                decode,
                prefill,
            ]);
            notes.extend(row.problem.iter().map(|problem| format!("{}: {problem}.\n", row.tag())));
        }
        notes.extend(
            self.chosen
                .iter()
                .map(|name| format!("* is what `build` and `run` choose; `stratac fit {name}` shows its memory.")),
        );
        format!("{table}\nDecode and prefill are estimates, in tokens a second without speculation.\n{notes}")
    }
}
