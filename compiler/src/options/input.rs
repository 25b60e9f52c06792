//! From the command line to one set of settings and the model that they are for.

use super::{Context, Settings, Slots, is_none, quoted, recipe, spelling, text_file};
use crate::hub::Remote;
use crate::model::{Draft, Encoder, Model, Overrides};
use crate::tokenizer::Template;
use crate::{Error, Result, gguf};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use strata_command::paths::{expand_home, folder_of, has_extension};
use strata_command::units::exact_size;

const DEFAULT_RECIPE: &str = "strata.toml";

#[derive(Clone)]
pub struct Request {
    pub model: PathBuf,
    pub recipe: Option<PathBuf>,
    pub settings: Settings,
    /// What the model and the draft are on the Hub, once `hub::resolve` has put files in place of their names.
    pub remote: Option<Remote>,
    pub remote_draft: Option<Remote>,
    /// What opens as [`Self::remote_encoder`].
    pub found_encoder: Option<PathBuf>,
}

impl Request {
    /// `input` is a model, a recipe or a folder to look in; flags override a recipe.
    pub fn new(input: Option<&Path>, mut flags: Settings) -> Result<Self> {
        flags.paths().for_each(|path| *path = expand_home(path));
        let input = input.map(expand_home).unwrap_or_else(|| ".".into());
        let (recipe, folder) = if input.is_dir() {
            (Some(input.join(DEFAULT_RECIPE)).filter(|recipe| recipe.exists()), input.as_path())
        } else if has_extension(&input, "toml") {
            (Some(input.clone()), folder_of(&input))
        } else if let Some(other) = &flags.model {
            let (input, other) = (input.display(), other.display());
            return Err(Error::Usage(format!("two models are named, {input} and {other}; --model goes with a recipe")));
        } else {
            return Ok(Self {
                model: input,
                recipe: None,
                settings: flags,
                remote: None,
                remote_draft: None,
                found_encoder: None,
            });
        };
        let mut settings = flags.or(recipe.as_deref().map(recipe::read).transpose()?.unwrap_or_default());
        let model = settings.model.take().unwrap_or_else(|| folder.to_owned());
        let model = if model.is_dir() { only_model(&model)? } else { model };
        Ok(Self { model, recipe, settings, remote: None, remote_draft: None, found_encoder: None })
    }

    pub fn open_model(&self) -> Result<Model> {
        let draft = match self.settings.draft.as_deref() {
            None => Draft::Own,
            Some(word) if is_none(word) => Draft::None,
            Some(path) => Draft::File(path),
        };
        let encoder = match self.settings.vision.as_deref() {
            None => self.found_encoder.as_deref().map_or(Encoder::None, Encoder::Found),
            Some(word) if is_none(word) => Encoder::None,
            Some(path) => Encoder::File(path),
        };
        let Settings { yarn, image_tokens, .. } = self.settings;
        let template = |path: &Path| Template::new(path, text_file::read(path, "chat template")?);
        let chat_template = self.settings.chat_template.as_deref().map(template).transpose()?;
        Model::open_with(&self.model, Overrides { draft, encoder, image_tokens, yarn, chat_template })
    }

    /// The image encoder beside a model on the Hub, unless `--vision` says otherwise.
    pub fn remote_encoder(&self) -> Option<Remote> {
        self.remote.as_ref().filter(|_| self.settings.vision.is_none())?.image_encoder()
    }

    /// Its headers are enough until it is fetched.
    pub fn find_encoder(&mut self) {
        self.found_encoder = self.remote_encoder().and_then(|encoder| encoder.local_path().ok());
    }

    /// The files that the options name for reading.
    pub fn inputs(&self) -> Vec<&Path> {
        let optional = [&self.recipe, &self.settings.draft, &self.settings.vision, &self.settings.chat_template];
        [&self.model].into_iter().chain(optional.into_iter().flatten()).map(PathBuf::as_path).collect()
    }

    pub fn plan_path(&self) -> &Path {
        self.settings.output.as_deref().unwrap_or(Path::new("plan.sp"))
    }

    pub fn pack_folder(&self) -> &Path {
        self.settings.pack_dir.as_deref().unwrap_or_else(|| folder_of(self.plan_path()))
    }

    /// The command that builds the same plan for another machine. It names files without their folders, so that a
    /// plan's bytes do not depend on where it was built.
    pub fn build_command(&self) -> String {
        let file = |path: &Path, remote: &Option<Remote>| match remote {
            Some(remote) => quoted(&remote.name()),
            None => quoted(&gguf::first_file(path).file_name().unwrap_or_default().to_string_lossy()),
        };
        let settings = &self.settings;
        let flags = [
            settings.draft.as_deref().map(|draft| format!("--draft {}", file(draft, &self.remote_draft))),
            settings.vision.as_deref().map(|path| format!("--vision {}", file(path, &None))),
            settings.image_tokens.map(|tokens| format!("--image-tokens {tokens}")),
            settings.chat_template.as_deref().map(|path| format!("--chat-template {}", file(path, &None))),
            settings.yarn.map(|factor| format!("--yarn {factor}")),
            settings.ctx.map(|context| match context {
                Context::Tokens(tokens) => format!("--ctx {tokens}"),
                Context::Max => "--ctx max".into(),
            }),
            settings.kv.map(|kv| format!("--kv {}", spelling(kv))),
            settings.sequences.map(|count| format!("--sequences {count}")),
            settings.kv_resident.map(|tokens| format!("--kv-resident {tokens}")),
            settings.expert_slots.map(|slots| match slots {
                Slots::Count(count) => format!("--expert-slots {count}"),
                Slots::All => "--expert-slots all".into(),
            }),
            settings.cpu_layers.map(|count| format!("--cpu-layers {count}")),
            settings.chunk.map(|tokens| format!("--chunk {tokens}")),
            settings.conversations.map(|bytes| format!("--conversations {}", exact_size(bytes))),
            settings.precision.map(|precision| format!("--precision {}", spelling(precision))),
            (settings.checked == Some(true)).then(|| "--checked".into()),
            settings.tune.as_ref().map(|overrides| format!("--tune {overrides}")),
        ];
        flags
            .into_iter()
            .flatten()
            .fold(format!("stratac build {}", file(&self.model, &self.remote)), |all, flag| all + " " + &flag)
    }
}

fn only_model(folder: &Path) -> Result<PathBuf> {
    let is_projector = |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("mmproj"));
    let mut models: BTreeSet<PathBuf> = std::fs::read_dir(folder)
        .map_err(|error| Error::file(folder, error))?
        .filter_map(|entry| Some(entry.ok()?.path()))
        .filter(|path| has_extension(path, "gguf") && !is_projector(path))
        .map(|path| gguf::first_file(&path))
        .collect();
    models.retain(|path| !gguf::is_draft(path));
    let folder = if folder == Path::new(".") { "this folder".into() } else { folder.display().to_string() };
    if models.len() > 1 {
        let names: Vec<_> = models.iter().filter_map(|path| path.file_name()?.to_str()).collect();
        return Err(Error::Usage(format!("{folder} holds {} models; name one of {}", models.len(), names.join(", "))));
    }
    models.pop_first().ok_or_else(|| {
        Error::Usage(format!("no model is named, and {folder} holds none; name a GGUF file, or a recipe that does"))
    })
}
