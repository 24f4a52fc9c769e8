# A column that would round or discard a value stops delivery.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my ($pub, $sub) = replicated_pair(
	start_publisher(), start_subscriber(), 'lossy', q{
	CREATE TABLE measure (id serial PRIMARY KEY, amount numeric(12, 4) DEFAULT 1.2345,
	                      amounts numeric(12, 4)[] DEFAULT '{1.2345}',
	                      ratios float8[] DEFAULT '{0.123456789012}', tally int DEFAULT 7);
});

# The agent has already delivered to the table each time that the column changes.
for my $case (
	[ amount => 'numeric(12, 4)', 'int' ],
	[ amount => 'numeric(12, 4)', 'numeric(12, 1)' ],
	[ amounts => 'numeric(12, 4)[]', 'numeric(12, 1)[]' ],
	[ ratios => 'float8[]', 'float4[]' ],
	[ tally => 'int', 'int GENERATED ALWAYS AS (0) STORED' ])
{
	my ($column, $sound, $lossy) = @$case;

	$pub->sql('INSERT INTO measure DEFAULT VALUES');
	$pub->sync;
	$pub->sql('DELETE FROM measure');
	$pub->sync;

	$sub->sql("ALTER TABLE measure DROP $column, ADD $column $lossy");
	$pub->sql('INSERT INTO measure DEFAULT VALUES');
	stops_with($pub, qr/\b$column\b/, "$sound into $lossy");
	is($sub->sql('SELECT count(*) FROM measure'), 0, 'the row is not applied');

	$sub->sql("ALTER TABLE measure DROP $column, ADD $column $sound");
	$pub->call('resume_subscription', 's');
	converges($pub, $sub, 'until the column can take it');
}

done_testing();
