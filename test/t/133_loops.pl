# No table is replicated back to where its rows come from.
use strict;
use warnings FATAL => 'all';

use Replicate::Article;
use Replicate::Test;
use Test::More;

my $server = start_publisher();

# Each has publication "p" and its own rows, in which a row that has gone round would show.
my ($north, $east, $south) = my @ring =
  map { Replicate::Database->create($server, $_) } qw(north east south);
$_->sql('CREATE EXTENSION replicate; CREATE SCHEMA shared') for @ring;
$_->publish(schemas => '{shared}') for @ring;

my $LOOP = qr/would replicate table \S+ in a loop/;

sub link_call
{
	my ($from, $to) = @_;
	return $from->subscribe_call($to, init => 'nosync');
}

sub connect_to
{
	my ($from, $to) = @_;

	$from->sql(link_call($from, $to));
	return $from->sync;
}

sub is_refused
{
	my ($db, $call, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	return fails_with($db, $call, $LOOP, qr/publication/, $test_name);
}

sub disconnect
{
	my (@publishers) = @_;

	$_->call('drop_subscription', 's') for @publishers;
	$_->wait_for('SELECT count(*) = 0 FROM replicate.dropped_subscriptions') for @publishers;
	return;
}

sub create_everywhere
{
	my ($table) = @_;

	$_->sql("CREATE TABLE $table (home text PRIMARY KEY); INSERT INTO $table VALUES ('$_->{name}')")
	  for @ring;
	return;
}

create_everywhere($_) for qw(item other third);
add_article($_, 'item') for @ring;

connect_to($north, $east);
is_refused($east, link_call($east, $north), 'two databases');
like(
	$east->error(link_call($east, $north)),
	qr/from table public.item of that subscriber, which sends them through subscription "s"/,
	'the detail says how the rows get here');
connect_to($east, $south);
is_refused($south, link_call($south, $north), 'three');
is_refused($south, link_call($south, $east), 'back to the middle');
is_refused(
	$east,
	"SELECT replicate.alter_subscription('s', dsn => '${\ $north->dsn}')",
	'by another connection string');
$south->sql(q{SELECT replicate.create_publication('daily', '{item}', kind => 'snapshot')});
is_refused(
	$south,
	$south->subscribe_call($north, publication => 'daily', init => 'nosync'),
	'by a snapshot publication');

$north->sql('ALTER TABLE item RENAME TO article');
$north->sync;
$east->sync;
is_refused($south, link_call($south, $north), 'after a rename');
$north->sql('ALTER TABLE article RENAME TO item');
$north->sync;
$east->sync;

$north->sql(
	'CREATE SCHEMA old; CREATE TABLE old.moved (n int); SELECT replicate.add_article($$p$$, $$old.moved$$)'
);
$north->sync;
$north->sql('ALTER SCHEMA old RENAME TO new');
$north->sync;
$east->call('create_publication', 'moved', '{new.moved}');
is_refused(
	$east,
	$east->subscribe_call($north, name => 'back', publication => 'moved', init => 'nosync'),
	'after a rename of the schema');

disconnect($north);
$east->sync;
$north->call('drop_article', 'p', 'new.moved');
connect_to($south, $north);
pass('once a link is dropped, the rest may be joined');

# The first link is now the newest, and what it brings has been passed on.
is_refused($north, link_call($north, $east), 'and that link would close the loop');
disconnect($east);
$south->sync;
connect_to($north, $east);
is_refused($east, link_call($east, $south), 'whichever link comes last');
disconnect($south);

# Two that send each other different tables.
$east->call('drop_article', 'p', 'item');
add_article($east, 'other');
connect_to($east, $north);
$north->sql(q{INSERT INTO item VALUES ('from north')});
$east->sql(q{INSERT INTO other VALUES ('from east')});
$_->sync for $north, $east;
is(rows_of($north, qw(item other)), rows_of($east, qw(item other)), 'different tables are no loop');
is_refused($east, article_call('add_article', 'item', init => 'nosync'), 'by add_article');
is_refused(
	$east,
	article_call('add_article', 'item', init => 'nosync', row_filter => "home > 'x'"),
	'whatever its filter');

add_article($east, 'item', target => 'public.echo');
$east->sync;
is(rows_of($north, 'echo'), rows_of($north, 'item'), 'rows may come back to another table');
is_refused($east, article_call('alter_article', 'item', target => 'public.item'), 'by a target');
is_refused(
	$north,
	article_call('add_article', 'echo', target => 'public.item', init => 'nosync') =~
	  s/^/SELECT replicate.drop_article('p', 'item');/r,
	'by two targets');
$north->sync;
add_article($east, 'third', init => 'nosync');
$east->sync;
$east->call('drop_article', 'p', 'third');
$east->sync;
add_article($north, 'third', init => 'nosync');
$north->sync;
pass('a table that has left one way may go the other');

# Both publish the schema, so no call can know.
$north->sql(q{BEGIN; CREATE TABLE shared.log (n int); INSERT INTO shared.log VALUES (1); COMMIT});
stops_with($east, $LOOP, 'a table that joins later');
$north->sync;
is(rows_of($north, 'shared.log') . rows_of($east, 'shared.log'), '(1)(1)', 'no row has gone round');
disconnect($north, $east);
$_->sql('DROP TABLE shared.log') for $north, $east;

# No call sees another's link.
create_everywhere('race');
$_->call('create_publication', 'racing', '{race}') for @ring;
my @calls =
  map {
	$ring[$_]->session('BEGIN;'
		  . $ring[$_]
		  ->subscribe_call($ring[ ($_ + 1) % @ring ], publication => 'racing', init => 'nosync'))
  } 0 .. $#ring;
$_->query_until(qr/sent/, "\\echo sent\nCOMMIT;\n") for @calls;
$_->quit for @calls;
my $stopped = wait_until(
	'a link to stop',
	sub {
		(grep { $_->status('state') eq 'stopped' } @ring)[0];
	});
stops_with($stopped, $LOOP, 'calls that race');
disconnect(@ring);

# A paused link keeps the news from the call.  Without a key, a row that came back would be there twice.
$_->sql('CREATE TABLE tally (n int)') for @ring;
$_->call('create_publication', 'tallies', '{tally}') for @ring;
for my $pair ([ $east, $south ], [ $north, $east ], [ $south, $north ])
{
	my ($from, $to) = @$pair;

	$from->subscribe($to, publication => 'tallies', init => 'nosync');
	$from->sync;
	$from->pause_subscription if $from == $east;
}
$east->sql('INSERT INTO tally VALUES (1)');
$east->call('resume_subscription', 's');
stops_with($north, $LOOP, 'a loop that the call could not know of');
is(rows_of($east, 'tally'), '(1)', 'no row comes back');
disconnect(@ring);

# Its farewell never arrives.
$north->call('drop_article', 'p', 'third');
add_article($north, 'item');
connect_to($north, $east);
$north->sql(
	"BEGIN; SELECT replicate.drop_subscription('s'); DELETE FROM replicate.dropped_subscriptions; COMMIT"
);
alter_article($east, 'item', target => '');
connect_to($east, $north);
pass('what a dropped subscription has left behind makes no loop');

# The second link is a remote distributor's, and the third has a role that is no superuser.
my ($one, $two, $three, $hub) =
  map { Replicate::Database->create($server, $_) } qw(one two three hub);
$hub->sql(
	'CREATE EXTENSION replicate; CREATE ROLE courier LOGIN; GRANT SET ON PARAMETER session_replication_role TO courier'
);
for my $db ($one, $two, $three)
{
	$db->sql(
		"CREATE EXTENSION replicate; CREATE TABLE item (id int PRIMARY KEY); ALTER TABLE item OWNER TO courier;
		 GRANT CREATE ON DATABASE $db->{name} TO courier");
	$db->publish(tables => '{item}');
}
$hub->call('add_publisher', 'two', $two->dsn);
connect_to($hub, $three);
connect_to($one, $two);
$hub->sync;
is_refused($three, link_call($three, $one), 'through a remote distributor');
is_refused($hub, $hub->subscribe_call($one, name => 'back', init => 'nosync'), 'by a call there');
is_refused(
	$hub,
	$hub->subscribe_call($one->dsn . ' user=courier', name => 'back', init => 'nosync'),
	'whatever the role');
disconnect($one);
$hub->sync;
connect_to($three, $one);
is_refused($one, link_call($one, $two), 'back to a publisher that does not know its subscriptions');

sub pull_call
{
	my ($from) = @_;
	return
	  "SELECT replicate.create_pull_subscription('pulled', 'p', '${\ $from->dsn}', init => 'nosync')";
}

is_refused($two, pull_call($one), 'by a pull subscription');
disconnect($three);
$two->sql(pull_call($one));
$two->sync('pulled');
$hub->sync;
is_refused($three, link_call($three, $one), 'through one');
$_->sql('DROP EXTENSION replicate') for $hub, $three, $two, $one;

# Copies have the same system identifier and OIDs.
$server->backup('image');
my $clone = PostgreSQL::Test::Cluster->new('clone');
$clone->init_from_backup($server, 'image');
$clone->start;
my $twin = Replicate::Database->new($clone, 'east');
connect_to($north, $twin);
is(rows_of($twin, 'item'), rows_of($east, 'item'), 'a physical copy of a source is no source');
$clone->stop('immediate');

done_testing();
