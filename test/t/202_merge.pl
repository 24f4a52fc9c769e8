# Sites that work apart, and the rules by which their changes are merged.
use strict;
use warnings FATAL => 'all';

use Replicate::Drift;
use Replicate::Test;
use Replicate::Writers;
use Test::More;

my $server = start_publisher;
my @rules = qw(publisher subscriber priority first last additive function columns);
my $schema = join '', map {
	"CREATE TABLE by_$_ (id int PRIMARY KEY, note text, n int); INSERT INTO by_$_ VALUES (1, 'old', 100), (2, 'old', 100);"
} @rules;
$schema .= q{
	CREATE FUNCTION longest(ours jsonb, theirs jsonb, old jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$ BEGIN
		IF theirs ->> 'note' = 'bad' THEN RAISE 'cannot decide'; END IF;
		RETURN jsonb_build_object('note', concat_ws('+', old ->> 'note', ours ->> 'note', theirs ->> 'note'));
	END $$;
	CREATE TABLE visit (id int PRIMARY KEY, region text NOT NULL, note text);
	INSERT INTO visit VALUES (1, 'north'), (2, 'south'), (3, 'north');
};

my $hub = writable($server, 'hub', $schema);
my ($north, $south) = map { writable($server, $_) } qw(north south);
$hub->publish(kind => 'merge');
$hub->sql(join '',
	map { "SELECT replicate.alter_article('p', 'by_$_', resolver => '$_');" } @rules[ 1 .. 5 ]);
$hub->sql(
	q{SELECT replicate.alter_article('p', 'by_function', resolver => 'longest');
	SELECT replicate.alter_article('p', 'by_columns', tracking => 'column');
	SELECT replicate.alter_article('p', 'visit', row_filter => $$region = replicate.parameter('region')$$)}
);
$hub->subscribe($north, name => 'north', priority => 200, parameters => '{"region": "north"}');
$south->sql("SELECT replicate.create_pull_subscription('south', 'p', '"
	  . $hub->dsn
	  . q{', priority => 50, parameters => '{"region": "south"}')});
$hub->sync('north');
$south->sync('south');
my $at_rest = "SELECT every(coalesce(waiting_for, '') ~ 'its schedule') FROM replicate.status";
$hub->wait_for($at_rest);

sub on_all_tables
{
	my ($statement) = @_;
	return join ';', map { $statement =~ s/TABLE/by_$_/r } @rules;
}

sub synchronize
{
	my @names = @_;

	for my $name (@names)
	{
		($name eq 'south' ? $south : $hub)->call('synchronize', $name);
		$hub->wait_for("$at_rest WHERE subscription = '$name'");
	}
	return;
}

$south->sql(on_all_tables("UPDATE TABLE SET note = 'south', n = n + 1 WHERE id = 1"));
$hub->sql(on_all_tables("UPDATE TABLE SET note = 'hub', n = n + 10 WHERE id = 1"));
$north->sql(on_all_tables("UPDATE TABLE SET note = 'north', n = n + 100 WHERE id = 1"));
$south->sql("UPDATE by_columns SET note = 'south' WHERE id = 2");
$north->sql('UPDATE by_columns SET n = 7 WHERE id = 2');
$north->wait_for("SELECT waiting_for ~ 'not due' FROM replicate.status");
is($hub->sql('SELECT note FROM by_subscriber WHERE id = 1'), 'hub', 'nothing is exchanged unasked');

synchronize(qw(north south north));
my $expected = <<~'END';
	publisher|hub|110
	subscriber|south|101
	priority|north|200
	first|south|101
	last|north|200
	additive|hub|211
	function|old+old+hub+north+south|110
	columns|hub|110
	2|south|7
	END
my $outcome = join ';', (map { "SELECT '$_', note, n FROM by_$_ WHERE id = 1" } @rules),
  'SELECT * FROM by_columns WHERE id = 2';
is($_->sql($outcome) . "\n", $expected, "each resolver has decided, at $_->{name}")
  for $hub, $north, $south;
is( $hub->sql(
		"SELECT local_node, remote_node, rule, resolution FROM replicate.conflicts
		WHERE table_name ~ 'priority|additive' OR key ->> 'id' = '2' ORDER BY table_name, id")
	  . "\n",
	<<~'END', 'the conflicts name the nodes and the rule');
	publisher|north|additive|merged
	north|south|additive|merged
	publisher|north|priority|remote won
	north|south|priority|local won
	END

my $lineage =
  q{SELECT site, changed_at > now() - interval '1 h', is_deleted FROM replicate.row_lineage('by_last', '{"id": 1}')};
is($_->sql($lineage), 'north|t|f', "lineage at $_->{name}") for $hub, $south;
is( $north->sql(
		"SELECT count(*) FROM pg_attribute WHERE attrelid = 'by_last'::regclass AND attnum > 0"),
	3,
	'no column is added');

$hub->sql("SELECT replicate.alter_article('p', 'by_columns', resolver => 'priority')");
$north->sql("UPDATE by_columns SET note = 'north' WHERE id = 1");
$hub->sql('UPDATE by_columns SET n = 1 WHERE id = 1');
$south->sql('UPDATE by_columns SET n = 2 WHERE id = 1');
$hub->sql("SELECT replicate.alter_subscription('north', priority => 10)");
synchronize(qw(north south));
is($south->sql('SELECT note, n FROM by_columns WHERE id = 1'),
	'north|1', 'each column is defended by the node that has written it');

my $visits = "SELECT string_agg(concat_ws(':', id, note), ' ' ORDER BY id) FROM visit";
$north->sql(
	"UPDATE visit SET region = 'south', note = 'moved' WHERE id = 1; INSERT INTO visit VALUES (2, 'north', 'blind')"
);
synchronize(qw(north south));
is_deeply(
	[ map { $_->sql($visits) } $hub, $north, $south ],
	[ '1:moved 2 3', '3', '1:moved 2' ],
	'each site keeps only its own rows, also of those that it has written');

$north->sql('SET replicate.receiving_from = 1; DELETE FROM visit');
is($hub->sql(drift_call() =~ s/'s'/'north'/r), 'visit 1 0 0', "validation goes by a site's filter");
$hub->sql(resync_call() =~ s/'s'/'north'/r);
is($north->sql($visits), '3', 'and so does a resync');

$hub->sql(
	"SELECT replicate.resolve_conflict(min(id)) FROM replicate.conflicts WHERE table_name ~ 'by_publisher'"
);
synchronize('south');
is($south->sql('SELECT note FROM by_publisher WHERE id = 1'),
	'north', "resolve_conflict gives every site the loser's row");

$north->sql("UPDATE visit SET note = 'north' WHERE id = 3");
$hub->sql(
	"UPDATE visit SET note = 'hub' WHERE id = 3; SELECT replicate.alter_article('p', 'visit', row_filter => '')"
);
synchronize('north');
is($north->sql($visits), '1:moved 2 3:hub', 'a new filter does not keep a verdict from its site');

$hub->sql("UPDATE by_function SET note = 'hub' WHERE id = 2");
$north->sql("UPDATE by_function SET note = 'bad' WHERE id = 2");
like(
	$hub->error("SELECT replicate.synchronize('north')"),
	qr/cannot decide/,
	'a resolver that raises an error stops the exchange');
$hub->wait_for(
	"SELECT state = 'stopped' AND last_error ~ 'cannot decide' FROM replicate.status WHERE subscription = 'north'"
);
$hub->sql(
	"SELECT replicate.alter_article('p', 'by_function', resolver => 'subscriber'); SELECT replicate.resume_subscription('north')"
);
synchronize('north');
is($hub->sql('SELECT note FROM by_function WHERE id = 2'),
	'bad', 'and the change is kept until it can be taken');

$hub->sql("SELECT replicate.alter_subscription('north', schedule => '200 ms')");
for my $n (1, 2)
{
	$north->sql("UPDATE by_last SET n = $n WHERE id = 2");
	$hub->wait_for('SELECT n FROM by_last WHERE id = 2', $n);
}
pass('a schedule takes the changes of a site');

$north->sql('DELETE FROM by_last WHERE id = 2');
wait_until(
	'the cleanup',
	sub {
		synchronize('south');
		$hub->sql(
			"SELECT count(*), count(DISTINCT key) FROM replicate.row_versions WHERE relid = 'by_last'::regclass"
		) eq '1|1';
	});
is($hub->sql($lineage), 'north|t|f',
	'old versions and tombstones are cleaned up, but not the lineage');

$south->sql('UPDATE by_last SET n = 3');
$south->sql("SELECT replicate.alter_subscription('south', updates => 'none')");
$south->sync('south');
is($hub->sql('SELECT n FROM by_last'),
	3, 'a site that stops writing need not wait for its schedule');

done_testing;
