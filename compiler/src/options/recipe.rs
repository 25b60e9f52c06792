//! Recipes: TOML files whose keys are the flags' names.

use super::{Settings, nearest, text_file};
use crate::hub::Name;
use crate::{Error, Result};
use clap::error::{ContextKind, ErrorKind};
use clap::{Args, FromArgMatches};
use std::collections::{BTreeMap, HashSet};
use std::path::{MAIN_SEPARATOR_STR, Path};
use strata_command::paths::{expand_home, folder_of};
use toml::{Spanned, Value};

const QUOTING: &str = r#"Put text in straight quotes (ram = "64 GB"), and a path with backslashes in single ones"#;

/// Paths in the result are relative to the current folder, and no longer to the recipe's.
pub fn read(path: &Path) -> Result<Settings> {
    let mut settings = parse(path, &text_file::read(path, "recipe")?)?;
    let may_be_names = [settings.model.clone(), settings.draft.clone()];
    let is_name = |named: &Path| {
        may_be_names.iter().flatten().any(|path| path == named) && Name::parse(named, folder_of(path)).is_some()
    };
    for named in settings.paths().filter(|named| !is_name(named)) {
        let portable = named.to_string_lossy().replace('\\', MAIN_SEPARATOR_STR);
        *named = folder_of(path).join(expand_home(portable.as_ref())).components().collect();
    }
    Ok(settings)
}

fn parse(path: &Path, text: &str) -> Result<Settings> {
    // Text copied from a web page has no-break spaces, which TOML allows only inside quotes.
    let spaced = text.replace('\u{a0}', " ");
    let (text, entries) =
        toml::from_str(text).map_or_else(|_| (&*spaced, toml::from_str(&spaced)), |entries| (text, Ok(entries)));
    let line = |offset: usize| 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
    let entries: BTreeMap<Spanned<String>, Value> = entries.map_err(|error| {
        let number = line(error.span().map_or(0, |span| span.start));
        let content: String = text.lines().nth(number - 1).unwrap_or_default().trim().chars().take(120).collect();
        Error::file(path, format!("line {number}, `{content}`, is not TOML: {}. {QUOTING}", error.message()))
    })?;
    let flags = Settings::augment_args(clap::Command::new("recipe").no_binary_name(true).disable_help_flag(true));
    let mut settings = Settings::default();
    let mut seen = HashSet::new();
    for (key, value) in &entries {
        let fail = |cause| Error::Usage(format!("{}: line {}: {cause}", path.display(), line(key.span().start)));
        let name = flag_name(&flags, key.get_ref()).map_err(fail)?;
        if !seen.insert(name) {
            return Err(fail(format!("`{name}` is set twice; remove one")));
        }
        let value = flag_value(value).map_err(|cause| fail(format!("`{name}` {cause}")))?;
        let one = flags.clone().try_get_matches_from([format!("--{name}={value}")]);
        let one = one.and_then(|matches| Settings::from_arg_matches(&matches));
        settings = settings.or(one.map_err(|error| fail(format!("`{name}` cannot be `{value}`: {}", cause(&error))))?);
    }
    Ok(settings)
}

fn flag_name<'a>(flags: &'a clap::Command, key: &str) -> Result<&'a str, String> {
    let typed = key.trim().trim_start_matches('-').to_lowercase().replace(['_', ' '], "-");
    let spellings = || {
        flags.get_arguments().filter_map(|flag| Some((flag, flag.get_long()?))).flat_map(|(flag, name)| {
            flag.get_all_aliases()
                .unwrap_or_default()
                .into_iter()
                .chain([name])
                .map(move |word| (word.to_owned(), name))
        })
    };
    spellings().find(|(word, _)| *word == typed).map(|(_, name)| name).ok_or_else(|| {
        if let Some(name) = nearest(&typed, spellings()).first() {
            return format!("unknown key `{key}`; did you mean `{name}`?");
        }
        let names: Vec<_> = flags.get_arguments().filter_map(clap::Arg::get_long).collect();
        format!("unknown key `{key}`; the keys are {}", names.join(", "))
    })
}

fn flag_value(value: &Value) -> Result<String, String> {
    match value {
        // TOML reads the \n of "D:\new" as a line break.
        Value::String(text) if text.trim_end().contains(char::is_control) => {
            Err(format!("holds a control character: {text:?}. {QUOTING}"))
        }
        Value::String(text) if text.trim().is_empty() => Err("is empty; give it a value or remove it".into()),
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(format!("{number:?}")),
        Value::Boolean(truth) => Ok(truth.to_string()),
        Value::Array(items) => Ok(items.iter().map(flag_value).collect::<Result<Vec<_>, _>>()?.join(", ")),
        Value::Table(_) | Value::Datetime(_) => Err(format!("must be text or a number, not a {}", value.type_str())),
    }
}

fn cause(error: &clap::Error) -> String {
    match (error.kind(), error.get(ContextKind::ValidValue), std::error::Error::source(error)) {
        (ErrorKind::InvalidValue, Some(valid), _) => format!("expected one of {valid}"),
        (.., Some(source)) => source.to_string(),
        (kind, ..) => kind.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::{Context, Kv, Os};

    fn read_bytes(bytes: &[u8]) -> Result<Settings> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("r.toml"), bytes).unwrap();
        let mut settings = read(&folder.path().join("r.toml"))?;
        settings.paths().for_each(|path| *path = path.strip_prefix(folder.path()).unwrap_or(path).to_owned());
        Ok(settings)
    }

    #[test]
    fn recipes_are_read_as_people_save_them() {
        let text = "# mine\r\nModel = 'mes modèles\\a b.gguf'\r\nGPU = ['RTX 3060', 8.6]\r\nRAM = \"16 GB\"\r\n\
                    Context = '256K'\r\nkv = 'INT8'\r\nKV_Resident = 32_768\r\nos = 'Windows'\r\nchecked = true\r\n";
        let settings = read_bytes(text.as_bytes()).unwrap();
        assert_eq!(settings.model.as_deref(), Some(Path::new("mes modèles/a b.gguf")));
        assert_eq!(settings.machine.gpu.as_deref(), Some("RTX 3060, 8.6"));
        assert_eq!((settings.machine.ram, settings.machine.os), (Some(16 << 30), Some(Os::Windows)));
        assert_eq!((settings.ctx, settings.kv), (Some(Context::Tokens(262_144)), Some(Kv::Int8)));
        assert_eq!((settings.kv_resident, settings.checked), (Some(32_768), Some(true)));

        let marked = format!("\u{feff}{text}");
        let encodings: [Vec<u8>; 8] = [
            marked.clone().into_bytes(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            text.replace(" = ", "\u{a0}=\u{a0}").into_bytes(),
            text.chars().map(|c| c as u8).collect(),
            text.replace("\r\n", "\r").into_bytes(),
        ];
        for bytes in encodings {
            assert_eq!(read_bytes(&bytes).unwrap(), settings);
        }
    }

    #[test]
    fn a_lone_latin_1_letter_is_not_taken_for_another_code_page() {
        for name in ["Anaïs", "Søren", "João", "Größe", "Ñandú", "Guðrún", "µ"] {
            let bytes: Vec<u8> = format!("model = '{name}.gguf'").chars().map(|c| c as u8).collect();
            assert_eq!(read_bytes(&bytes).unwrap().model, Some(format!("{name}.gguf").into()));
        }
    }

    #[test]
    fn a_tilde_is_the_home_folder_and_none_is_no_path() {
        let settings = read_bytes(b"model = '~/m.gguf'\ndraft = 'none'").unwrap();
        assert_eq!(settings.model, Some(strata_system::home_folder().unwrap().join("m.gguf")));
        assert_eq!(settings.draft, Some("none".into()));
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        for (text, wanted) in [
            ("\nkv_residnet = 4", "line 2: unknown key `kv_residnet`; did you mean `kv-resident`?"),
            ("zzz = 4", "the keys are model, draft"),
            ("ctx = 1\nCTX = 2", "`ctx` is set twice"),
            ("kv = 'f32'", "`kv` cannot be `f32`: expected one of f16, int8, q4"),
            ("ram = 64", "give a unit, as in 64GB"),
            ("ctx = 128.000", "whole number of tokens"),
            ("os = 'linux'\nram = 64 GB", "line 2, `ram = 64 GB`, is not TOML"),
            (r#"model = "D:\new\tiny.gguf""#, "control character"),
            ("[gpu]\nname = 'h100'", "not a table"),
        ] {
            let error = read_bytes(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(wanted) && error.contains("r.toml"), "{error}");
        }
    }
}
