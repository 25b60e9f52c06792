//! Reads a request's JSON. Unknown fields are ignored, null counts as absent, and an error names its field.
//! Whatever is read is charged to the request's share of memory, and what is not read costs nothing more.

use crate::error::{ApiError, Result};
use crate::preparation::Preparation;
use serde::Deserialize;
use serde::de::value::{BorrowedStrDeserializer, Error};
use serde_json::Value;
use std::fmt::Display;
use strata_generate::footprint;

/// A list's item as a field, and the message or tool that is made of it.
const ITEM_BYTES: usize = 512;

pub(crate) struct Field<'a> {
    pub value: &'a Value,
    pub work: &'a Preparation<'a>,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value, work: &'a Preparation<'a>) -> Self {
        Self { value, work, path: String::new() }
    }

    pub fn invalid(&self, problem: impl Display) -> ApiError {
        // The problem may quote the value.
        ApiError::Invalid(format!("{}: {problem}", self.path).chars().take(300).collect())
    }

    /// Null unless this is an object that has the key.
    pub fn at(&self, key: &str) -> Self {
        let path = if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) };
        Self { value: &self.value[key], work: self.work, path }
    }

    /// The first of these keys that is present.
    pub fn first_of(&self, keys: &[&str]) -> Self {
        self.at(keys.iter().find(|&&key| !self.value[key].is_null()).unwrap_or(&keys[0]))
    }

    pub fn is_present(&self) -> bool {
        !self.value.is_null()
    }

    pub fn optional<T: Deserialize<'a>>(&self) -> Result<Option<T>> {
        if let Some(text) = self.value.as_str() {
            // A type that takes no string would copy all of it into its error.
            let start = &text[..text.floor_char_boundary(64)];
            T::deserialize(BorrowedStrDeserializer::<Error>::new(start)).map_err(|error| self.invalid(error))?;
            self.work.count_text(text.len());
        }
        // It is copied, and the copy is joined to others.
        self.work.charge(2 * footprint(self.value))?;
        Option::deserialize(self.value).map_err(|error| self.invalid(error))
    }

    pub fn required<T: Deserialize<'a>>(&self) -> Result<T> {
        self.optional()?.ok_or_else(|| self.invalid("this field is required"))
    }

    pub fn or_default<T: Deserialize<'a> + Default>(&self) -> Result<T> {
        Ok(self.optional()?.unwrap_or_default())
    }

    /// A number of tokens. Agents ask for more than any context holds.
    pub fn count(&self) -> Result<Option<u32>> {
        Ok(self.optional::<u64>()?.map(|count| count.try_into().unwrap_or(u32::MAX)))
    }

    /// A count, or llama.cpp's -1 for no limit.
    pub fn limit(&self) -> Result<Option<u32>> {
        if *self.value == -1 { Ok(Some(u32::MAX)) } else { self.count() }
    }

    /// A list of token ids, which may be as long as the context.
    pub fn tokens(&self) -> Result<Vec<u32>> {
        let wrong = || self.invalid("this must be a list of token ids");
        let items = self.value.as_array().ok_or_else(wrong)?;
        self.work.charge(2 * size_of::<u32>() * items.len())?;
        items.iter().map(|item| item.as_u64().and_then(|token| token.try_into().ok()).ok_or_else(wrong)).collect()
    }

    /// None if absent.
    pub fn items(&self) -> Result<Vec<Self>> {
        let item = |(index, value)| Self { value, work: self.work, path: format!("{}[{index}]", self.path) };
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => {
                self.work.charge(items.len() * (ITEM_BYTES + self.path.len()))?;
                Ok(items.iter().enumerate().map(item).collect())
            }
            _ => Err(self.invalid("this must be a list")),
        }
    }

    /// The items of a list of strings, numbers or flags.
    pub fn list<T: Deserialize<'a>>(&self) -> Result<Vec<T>> {
        self.items()?.iter().map(Self::required).collect()
    }
}
