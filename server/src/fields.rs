//! Reads a request's JSON. Unknown fields are ignored, null counts as absent, and an error names its field.

use crate::error::{ApiError, Result};
use serde::Deserialize;
use serde_json::Value;
use std::fmt::Display;

pub(crate) struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn invalid(&self, problem: impl Display) -> ApiError {
        // The problem may quote the value, which may be huge.
        ApiError::Invalid(format!("{}: {problem}", self.path).chars().take(300).collect())
    }

    /// Null unless this is an object that has the key.
    pub fn at(&self, key: &str) -> Self {
        let path = if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) };
        Self { value: &self.value[key], path }
    }

    /// The first of these keys that is present.
    pub fn first_of(&self, keys: &[&str]) -> Self {
        self.at(keys.iter().find(|&&key| !self.value[key].is_null()).unwrap_or(&keys[0]))
    }

    pub fn is_present(&self) -> bool {
        !self.value.is_null()
    }

    pub fn optional<T: Deserialize<'a>>(&self) -> Result<Option<T>> {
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

    /// None if absent.
    pub fn items(&self) -> Result<Vec<Self>> {
        let item = |(index, value)| Self { value, path: format!("{}[{index}]", self.path) };
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => Ok(items.iter().enumerate().map(item).collect()),
            _ => Err(self.invalid("this must be a list")),
        }
    }
}
