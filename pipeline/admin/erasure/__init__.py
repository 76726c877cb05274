"""Removes one person from a store: from its files, by a rewrite, and then from its tables.

An erasure changes published files, so it has its own journal in `_rewrites/`. Every reader applies that
journal, so `verify --deep` passes afterwards and still finds a change made by hand. The steps are:

1. Publish what workers have committed, search, and ask. A crash here changes nothing.
2. Write `ID.begun`, and then the hashes. From here the erasure is unfinished until the same command is rerun.
3. Wait for the commits that workers have staged, and search what is new.
4. Write the new files to `_rewrites/staged/`.
5. Create `N.json`, with each file's old and new checksum. From here any later `erase` finishes this one.
6. Replace the files, and write `N.done`. Readers accept either checksum meanwhile.
7. Commit to each table, and delete its older files. A sync does this too. Until then, a query that cannot
   sync warns.
8. Delete the bucket's old versions, and write `ID.ended`. All old versions of data and tables go, because a
   deleted or expired file may also have held the rows. Those of `_journal/` stay.

These rules make it safe beside other processes:

- A worker looks for new hashes after staging and before committing. So either it sees them, or step 3 sees
  its files. If its commit does not come within three seconds, the erasure takes the number with an empty
  segment, and the worker reads those records again.
- A training set or snapshot is either complete before step 2 and is searched, or its command deletes it.
- A worker publishes only where no file exists, so a recovering worker cannot bring an old file back.
- A sync that read the old files has its commit refused, and reads again.
- Of two erasures that searched at the same time, the second stops at step 5. So does an erasure whose files
  `expire` may have rewritten.

What is removed, in detail:

- Logs: in the mly layout, the remaining rows of a batch become one line each. An emptied file stays. In a
  shared file, the other models' members keep their bytes.
- Tables: rows and labels go even if their own file has expired, and so do their ids in the index. If a file
  of labels is gone, a batch's list of labels goes whole.
- Dead letters: a letter goes if it belongs to a matching call, has the value in the field at any depth, or
  has it as a word. In a record that can be parsed, the word needs six characters. Both halves of a call go.
- Labels: a label goes if it belongs to a matching row, has the value as its id (unless that is another call's
  id), has it under the field's name, or has a value of six or more characters as a word. In a batch's list,
  the erased rows' items become null.
- Training sets: rows go by id, and in Parquet also by the field's column. In `features.json`, the value and
  any category that only erased rows had become null and keep their column.
"""
