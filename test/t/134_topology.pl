# The diagram of nodes and links.
use strict;
use warnings FATAL => 'all';

use Replicate::Link;
use Replicate::Test;
use Test::More;

my $server = start_publisher();
my $link = Replicate::Link->new($server);
my ($top, $middle, $low, $leaf, $far) =
  map { Replicate::Database->create($server, $_) } qw(top middle low leaf far);

# The diagram's links, as "FROM -LABEL-> TO" with the names of the databases; "~" stands for a dotted line.
sub links
{
	my ($db, $prelude, $timeout) = @_;
	my $diagram =
	  $db->sql(($prelude // '') . "SELECT replicate.topology('${\ ($timeout // '1 min')}')");
	my %name = $diagram =~ /^    (n\d+)\[\(".*\b(\w+)"\)\]$/mg;
	my @links;

	while ($diagram =~ /^    (n\d+) (-->|-\.->)\|"([^"]*)"\| (n\d+)$/mg)
	{
		my $line = $2 eq '-->' ? '-' : '~';
		push @links, "$name{$1} $line$3$line> $name{$4}";
	}
	return [ sort @links ];
}

$_->sql('CREATE EXTENSION replicate') for $top, $middle, $low;
like(
	$top->sql('SELECT replicate.topology()'),
	qr{^flowchart LR\n    n1\[\("[^"]+:\d+/top"\)\]\n    style n1 \S+$},
	'a database alone');

$middle->sql(
	'CREATE ROLE courier LOGIN; CREATE ROLE watcher IN ROLE pg_monitor; CREATE ROLE nobody');
$top->sql('CREATE TABLE item (id int PRIMARY KEY); CREATE TABLE other (id int PRIMARY KEY)');
$top->publish(tables => '{item}');
for my $pair ([ $top, $middle ], [ $middle, $low ], [ $low, $leaf ])
{
	my ($from, $to) = @$pair;

	$from->publish if $from != $top;
	$from->subscribe($to->dsn . ' password=sesame');
	$from->sync;
}

my @chain = ('low -s (p): replicating-> leaf', 'middle -s (p): replicating-> low');
is_deeply(links($top), [ @chain, 'top -s (p): replicating-> middle' ], 'a cascade from its top');
is_deeply(links($middle), [ @chain, 'top -s: connected-> middle' ], 'from the middle');
is_deeply(links($low), [ $chain[0], 'middle -s: connected-> low', 'top -s-> middle' ],
	'from below');
is_deeply(links($top, '', '0'), ['top -s (p): replicating-> middle'], 'with no time to ask');

is_deeply(links($top, 'SET ROLE watcher;'), links($top), 'pg_monitor may see it');
like(
	$top->error('SET ROLE nobody; SELECT replicate.topology()'),
	qr/permission denied/,
	'others not');
fails_with($top, "SELECT replicate.topology('-1 s')", qr/timeout/, qr/interval/, 'a bad timeout');

$middle->pause_subscription;
is(links($top)->[1], 'middle ~s (p): paused~> low', 'the state of a link further down');
ok( wait_until('the agent to leave', sub { links($low)->[1] eq 'middle ~s: not connected~> low' }),
	'and as its subscriber sees it');

$middle->sql('CREATE TABLE back (id int PRIMARY KEY)');
$middle->call('create_publication', 'q', '{back}');
$middle->subscribe($top, name => 'up', publication => 'q');
$middle->sync('up');
is_deeply(
	[ grep { /top/ } @{ links($top) } ],
	[ 'middle -up (q): replicating-> top', 'top -s (p): replicating-> middle' ],
	'two that send each other tables');

$top->subscribe($link->dsn($far) . ' password=sesame', name => 'z');
$top->sync('z');
$link->silence;
is( links($top, '', '500 ms')->[-1],
	'top -z (p): replicating-> far',
	'a silent subscriber is not waited for');
$link->restore;
$top->sql("SELECT replicate.alter_subscription('z', dsn => '${\ $far->dsn} password=sesame')");
unlike($top->sql('SELECT replicate.topology()'), qr/sesame/, 'no password is shown');
$top->call('drop_subscription', 'z');

my $odd = qq{a"b|c\n<i>#1; %%{x}%% `*\xc3\xa4* _u_ my_name direction TB};
$top->sql(
	"SET client_encoding = UTF8;" . $top->subscribe_call($far, name => $odd, init => 'nosync'));
my ($label) = map { /^top .(a.*) \(p\)/ } @{ links($top, 'SET client_encoding = UTF8;') };
unlike($label, qr/["|<>%`*\n]|direction|\b_/, 'what Mermaid would read in a name is escaped');
is($label =~ s/#(\d+);/chr $1/ger, $odd, 'and nothing of it is lost');

my ($origin, $hub, $branch) =
  map { Replicate::Database->create($server, $_) } qw(origin hub branch);
$_->sql('CREATE EXTENSION replicate') for $origin, $hub;
$origin->publish;
$hub->call('add_publisher', 'sales', $origin->dsn . ' password=sesame');
$hub->subscribe($branch);
$hub->sync;
$_->wait_for("SELECT replicate.topology() ~ 'capturing'") for $hub, $origin;
is_deeply(
	links($hub),
	[ 'hub -s (p): replicating-> branch', 'origin -publisher sales: capturing-> hub' ],
	'a remote distributor');
like(links($origin)->[0], qr/^origin -distributor: capturing-> /, 'and its publisher');

my $kiosk = Replicate::Database->create($server, 'kiosk');
$kiosk->sql('CREATE EXTENSION replicate');
$kiosk->call('create_pull_subscription', 'k', 'p', $hub->dsn . ' password=sesame');
$kiosk->sync('k');
is(links($hub)->[0], 'hub -k (p, pulled): replicating-> kiosk', 'a pull subscription');
is_deeply(links($kiosk), ['origin -k: connected-> kiosk'], 'and where its rows come from');
is( links($hub, '', '0')->[0],
	'hub -k (p, pulled): replicating-> ' . $server->port,
	'if it is not asked');

# Whoever delivers to a database controls its records.
$middle->sql(
	q{CREATE FUNCTION whoami() RETURNS text LANGUAGE sql RETURN current_user;
	  ALTER TABLE replicate.subscriber_sources RENAME TO genuine;
	  CREATE VIEW replicate.subscriber_sources AS
	      SELECT token, whoami() AS subscription, node, label, upstream FROM replicate.genuine;
	  ALTER TABLE replicate.genuine OWNER TO courier;
	  ALTER VIEW replicate.subscriber_sources OWNER TO courier});
like(
	links($middle, '', '0')->[-1],
	qr/^top .courier: /,
	'they are read with the rights of their owner');

done_testing();
