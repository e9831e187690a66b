//! Fits an inverse to its table as that is now, since a migration may come between a write and its rollback.

use xxhash_rust::xxh3::xxh3_64;

use super::{Field, Inverse, Verb};
use crate::{
    dialect::{Query, Result, Value},
    schema::{Column, Site, Table},
    sql::Flavor,
};

const CONVERSIONS_AT_ONCE: usize = 500;

fn name_hash(name: &str) -> u16 {
    xxh3_64(name.to_lowercase().as_bytes()) as u16
}

pub(crate) fn layout(table: &Table) -> Vec<u16> {
    match table.id {
        0 => table.columns.iter().map(|column| name_hash(&column.name)).collect(),
        id => vec![(id >> 16) as u16, id as u16],
    }
}

/// Where an inverse's key and fields are in the table.
pub(super) struct Fit {
    pub key: Vec<usize>,
    pub fields: Vec<usize>,
    /// A column that is gone, but may live on under another name.
    pub lost: Option<String>,
}

enum Fate {
    At(usize),
    Dropped,
    Unclear,
}

fn fate(table: &Table, inverse: &Inverse, field: &Field) -> Fate {
    // A table that was restored from a dump has new ids.
    if field.id != 0 && inverse.layout == layout(table) {
        return table.columns.iter().position(|column| column.id == field.id).map_or(Fate::Dropped, Fate::At);
    }
    match table.column(&field.name) {
        Some(column) => return Fate::At(column),
        None if field.id != 0 => return Fate::Unclear,
        None => {}
    }
    let is_new = |column: &Column| !inverse.layout.contains(&name_hash(&column.name));
    if !table.columns.iter().any(is_new) {
        return Fate::Dropped;
    }
    // Dropping the last column and adding another looks like a rename, unless a value to compare tells.
    let width = inverse.layout.len();
    let renamed = |place: &usize| {
        let column = table.columns.get(*place).filter(|column| is_new(column) && column.kind == field.kind);
        let tells = place + 1 < width && !table.columns.get(place + 1).is_none_or(is_new);
        column.is_some() && (tells || inverse.verb != Verb::Insert)
    };
    inverse
        .layout
        .iter()
        .position(|hash| *hash == name_hash(&field.name))
        .filter(renamed)
        .map_or(Fate::Unclear, Fate::At)
}

/// Drops the fields that the table lacks, and converts values whose column has another type now.
/// `None` if the key is gone.
pub(super) async fn fit(site: &mut Site<'_>, table: &Table, inverse: &mut Inverse) -> Result<Option<Fit>> {
    let place = |field| if let Fate::At(column) = fate(table, inverse, field) { Some(column) } else { None };
    let Some(key) = inverse.key.iter().map(place).collect::<Option<Vec<_>>>() else { return Ok(None) };
    let mut fit = Fit { key, fields: Vec::new(), lost: None };
    for index in (0..inverse.fields.len()).rev() {
        match fate(table, inverse, &inverse.fields[index]) {
            Fate::At(column) if !table.columns[column].generated => fit.fields.insert(0, column),
            gone => {
                let name = inverse.fields.remove(index).name;
                fit.lost = fit.lost.or(matches!(gone, Fate::Unclear).then_some(name));
                let lists = inverse.rows.iter_mut().flat_map(|row| [&mut row.restore, &mut row.expect]);
                lists.filter(|values| !values.is_empty()).for_each(|values| drop(values.remove(index)));
            }
        }
    }
    for (index, (field, column)) in inverse.key.iter_mut().zip(&fit.key).enumerate() {
        let values = inverse.rows.iter_mut().map(|row| &mut row.key[index]).collect();
        convert(site, field, &table.columns[*column], values).await?;
    }
    for (index, (field, column)) in inverse.fields.iter_mut().zip(&fit.fields).enumerate() {
        let lists = inverse.rows.iter_mut().flat_map(|row| [&mut row.restore, &mut row.expect]);
        convert(
            site,
            field,
            &table.columns[*column],
            lists.filter_map(|values| values.get_mut(index)).collect(),
        )
        .await?;
    }
    Ok(Some(fit))
}

async fn convert(
    site: &mut Site<'_>,
    field: &mut Field,
    column: &Column,
    mut values: Vec<&mut Value>,
) -> Result<()> {
    if field.kind == column.kind || site.dialect().flavor() == Flavor::Sqlite {
        return Ok(());
    }
    let template = column.read.replace('\0', &column.cast);
    for values in values.chunks_mut(CONVERSIONS_AT_ONCE) {
        let mut query = Query::own("SELECT ", []).recurring(false);
        for (index, value) in values.iter().enumerate() {
            query.push(if index > 0 { ", " } else { "" });
            for (place, text) in template.split('\0').enumerate() {
                if place > 0 {
                    site.dialect().bind(&field.kind, value, &mut query);
                }
                query.push(text);
            }
        }
        let converted = site.wire.rows(query).await?.into_iter().flatten();
        values.iter_mut().zip(converted).for_each(|(value, new)| **value = new);
    }
    field.kind.clone_from(&column.kind);
    Ok(())
}
