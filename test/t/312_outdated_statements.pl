# The statements that DDL makes useless do not pile up in the subscriber's sessions.

use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my ($pub, $sub) = replicated_pair(
	start_publisher(), start_subscriber(), 'shop',
	"CREATE TABLE item (id int PRIMARY KEY, note text, price int);
	 INSERT INTO item SELECT n * 100, repeat('note', 100), 0 FROM generate_series(1, 1000) n",
	streams => 2);

# Only a session itself can see what it has prepared, so a check of each row looks.
$sub->sql(
	q{
	CREATE FUNCTION report() RETURNS boolean LANGUAGE plpgsql AS $$
	BEGIN
		RETURN set_config('application_name', 'updates: ' || count(*), false) IS NOT NULL
		  FROM pg_prepared_statements WHERE statement ~ 'UPDATE.*item';
	END
	$$;
	ALTER TABLE item ADD CHECK (id % 5000 <> 0 OR report()) NOT VALID});

sub alter_and_update
{
	my ($column) = @_;

	$pub->sql(
		join ';', "ALTER TABLE item ADD $column int",
		$pub->sync_call, 'UPDATE item SET price = price + 1',
		$pub->sync_call);
	return $sub->sql(
		"SELECT pid, application_name FROM pg_stat_activity WHERE application_name ~ '^updates' ORDER BY pid"
	);
}

my $first = alter_and_update('a');
like($first, qr/^\d+\|updates: 1\n\d+\|updates: 1$/, 'each stream has prepared an update');
alter_and_update($_) for qw(b c);
is(alter_and_update('d'), $first, 'and after more DDL, the same sessions have no more');
converges($pub, $sub, 'the rows are equal');

done_testing();
