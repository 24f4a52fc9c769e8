# The DDL and the large transactions that the bank runs beside its load.
package Soak::Chores;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';

our @EXPORT = qw(@ADDITIONS @ALTERATIONS @TABLE_CHORES tidy_up);

# Any chore may follow any other. A mend can make up for these, if a subscriber has missed them.
our @ADDITIONS = (
	'ALTER TABLE account ADD IF NOT EXISTS opened timestamptz DEFAULT now()',
	'ALTER TABLE ledger ADD IF NOT EXISTS stamp float8 DEFAULT random()',
	'CREATE INDEX IF NOT EXISTS ledger_payer ON ledger (payer)');

# These must arrive in the stream.
our @ALTERATIONS = (
	'ALTER TABLE account ALTER rating TYPE bigint USING rating + balance % 2;
	 ALTER TABLE account ALTER rating TYPE int',
	'ALTER TABLE account RENAME rating TO grade;
	 UPDATE account SET grade = grade + 1 WHERE id = 50;
	 ALTER TABLE account RENAME grade TO rating',
	'BEGIN; ALTER TABLE ledger ADD mistake int DEFAULT 1; ROLLBACK');

# These make the agents start afresh, or are too heavy for a steady load.
our @TABLE_CHORES = (
	'CREATE TABLE IF NOT EXISTS statement AS SELECT id, balance FROM account',
	'CREATE TABLE IF NOT EXISTS card (id serial PRIMARY KEY, holder text);
	 INSERT INTO card (holder) SELECT name FROM branch',
	'BEGIN; SAVEPOINT s; SELECT teller.file_away(500); ROLLBACK TO s;
	 SELECT teller.file_away(4500); COMMIT');

# The script that undoes what chores and faults have added, and closes the books.
sub tidy_up
{
	return 'SET client_min_messages = warning;
		ALTER TABLE account DROP IF EXISTS opened;
		ALTER TABLE ledger DROP IF EXISTS stamp;
		DROP INDEX IF EXISTS ledger_payer;
		DROP TABLE IF EXISTS statement, card, annex.loan;
		SELECT teller.close_books()';
}

1;
