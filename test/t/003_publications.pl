# What each kind of publication holds.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

my ($pub, $all) = database_pair(
	$publisher, $subscriber, 'whole', q{
	CREATE SCHEMA north;
	CREATE SCHEMA south;
	CREATE TABLE north.a (id int PRIMARY KEY);
	CREATE TABLE north.b (id int PRIMARY KEY);
	CREATE TABLE south.c (id int PRIMARY KEY);
	CREATE TABLE south.keyless (n int);
	CREATE UNLOGGED TABLE north.scratch (id int PRIMARY KEY);
});
my %subscribers =
  (whole => $all, map { $_ => Replicate::Database->create($subscriber, $_) } qw(north listed));

my (undef, undef, $messages) = $publisher->psql(
	'whole', q{
	SELECT replicate.create_publication('whole');
	SELECT replicate.create_publication('north', schemas => '{north}');
	SELECT replicate.create_publication('listed', tables => '{north.a, south.c}');
});
like($messages, qr/NOTICE: .*(keyless.*FULL|FULL.*keyless)/s, 'a keyless table gets a notice');
$pub->subscribe($subscribers{$_}, name => $_, publication => $_) for sort keys %subscribers;

sub holds
{
	my ($name, $tables, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$pub->sync($name);
	return is_deeply($subscribers{$name}->contents, { $pub->contents->%{@$tables} }, $test_name);
}

$pub->sync($_) for keys %subscribers;
$pub->sql(
	"BEGIN;"
	  . join('',
		map { "INSERT INTO $_ VALUES (1), (2);" }
		  qw(north.a north.b north.scratch south.c south.keyless))
	  . 'UPDATE south.keyless SET n = 3 WHERE n = 1; COMMIT');
holds('whole', [qw(north.a north.b south.c south.keyless)], 'the whole database');
holds('north', [qw(north.a north.b)], 'a schema');
holds('listed', [qw(north.a south.c)], 'listed tables');

$pub->sql(
	q{
	BEGIN;
	CREATE TABLE north.later (n int);
	INSERT INTO north.later VALUES (1), (2);
	UPDATE north.later SET n = 3 WHERE n = 2;
	COMMIT;
	DELETE FROM north.later WHERE n = 1;
	CREATE TABLE south.later AS SELECT 1 AS n;
	TRUNCATE north.a, north.b, south.c;
	INSERT INTO north.a VALUES (5);
});
holds(
	'whole',
	[qw(north.a north.b north.later south.c south.keyless south.later)],
	'new tables join the whole database');
holds('north', [qw(north.a north.b north.later)], 'a new table joins its schema');
holds('listed', [qw(north.a south.c)], 'new tables do not join a list');

$pub->sql('UPDATE north.later SET n = 4; UPDATE south.later SET n = 2');
converges($pub, $all, 'tables that joined take changes', subscription => 'whole');

done_testing();
